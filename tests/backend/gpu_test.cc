#include "backend/gpu.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace dunlin {
namespace {

namespace fs = std::filesystem;

class GpuHardware : public testing::Test {
 protected:
  ~GpuHardware() override { fs::remove_all(root); }

  void write(const fs::path& path, const std::string& text) const {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text << '\n';
  }

  bool counts_card(const std::string& vendor, const std::string& kind, const std::string& driver) const {
    const fs::path card = "sys/bus/pci/devices/0000:01:00.0";
    fs::remove_all(root);
    write(card / "vendor", vendor);
    write(card / "class", kind);
    if (!driver.empty()) fs::create_symlink("../../drivers/" + driver, root / card / "driver");
    return has_gpu_hardware(root);
  }

  const fs::path root = fs::path(testing::TempDir()) / ("dunlin-machine-" + std::to_string(getpid()));
};

TEST_F(GpuHardware, ShowsAsANumberedNode) {
  EXPECT_FALSE(has_gpu_hardware(root));
  write("dev/nvidiactl", "");
  write("dev/nvidia", "");
  EXPECT_FALSE(has_gpu_hardware(root));
  write("dev/nvidia3", "");
  EXPECT_TRUE(has_gpu_hardware(root));
}

TEST_F(GpuHardware, ShowsAsACardThatLacksItsDriver) {
  EXPECT_TRUE(counts_card("0x10de", "0x030200", ""));
  EXPECT_TRUE(counts_card("0x10de", "0x030000", "nouveau"));
  EXPECT_FALSE(counts_card("0x10de", "0x030200", "nvidia"));
  EXPECT_FALSE(counts_card("0x10de", "0x030200", "vfio-pci"));
  EXPECT_FALSE(counts_card("0x10de", "0x040300", ""));  // sound
  EXPECT_FALSE(counts_card("0x1002", "0x030000", ""));
}

}  // namespace
}  // namespace dunlin
