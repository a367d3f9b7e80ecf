#include "backend/host/machine.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/numbers.h"

namespace dunlin::host {
namespace {

namespace fs = std::filesystem;

// The folders of this process's control group and of those above it, for one controller, under cgroup v1 and v2.
std::vector<fs::path> control_groups(const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream list("/proc/self/cgroup");
  for (std::string id, names, path; getline(list, id, ':') && getline(list, names, ':') && getline(list, path);) {
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(fs::path("/sys/fs/cgroup") / names);
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

// The number at `index` in a file. Absent files, "max" and -1 all mean that there is no limit.
std::optional<int64_t> read_limit(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t value = 0;
  for (int i = 0; i <= index; ++i) file >> value;
  return file && value > 0 ? std::optional(value) : std::nullopt;
}

}  // namespace

int usable_cores() {
  std::array<cpu_set_t, 8> allowed{};
  if (sched_getaffinity(0, sizeof allowed, allowed.data()) != 0) fail("cannot count the cores; set --threads");
  int64_t cores = CPU_COUNT_S(sizeof allowed, allowed.data());
  const auto apply_quota = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period) cores = std::min(cores, divide_up(*quota, *period));
  };
  for (const fs::path& group : control_groups("cpu")) {
    apply_quota(read_limit(group / "cpu.max"), read_limit(group / "cpu.max", 1));
    apply_quota(read_limit(group / "cpu.cfs_quota_us"), read_limit(group / "cpu.cfs_period_us"));
  }
  return static_cast<int>(cores);
}

uint64_t usable_memory_bytes() {
  std::ifstream info("/proc/meminfo");
  std::string key;
  while (info >> key && key != "MemAvailable:") info.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  int64_t bytes = 0;
  if (!(info >> bytes)) fail("cannot read MemAvailable from /proc/meminfo");
  bytes *= 1024;
  for (const fs::path& group : control_groups("memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      bytes = std::min(bytes, read_limit(group / file).value_or(bytes));
    }
  }
  return bytes;
}

}  // namespace dunlin::host
