// A libcuda.so.1 that starts with FAKE_DRIVER_STATUS, and has FAKE_DRIVER_VERSION.
#include <cstdlib>
#include <string>

extern "C" {

int cuInit(unsigned /*flags*/) { return std::stoi(std::getenv("FAKE_DRIVER_STATUS")); }

int cuDriverGetVersion(int* version) {
  *version = std::stoi(std::getenv("FAKE_DRIVER_VERSION"));
  return 0;
}

int cuGetErrorString(int /*status*/, const char** text) {
  *text = "a made-up fault";
  return 0;
}
}
