#include "backend/samplers.h"

#include "backend/subjects.h"

namespace dunlin::suite {

std::map<std::string, Subject> samplers() {
  auto subjects = cpu_subjects();
  subjects["reference"] = {reference, 0};
  return subjects;
}

int affordable_draws() { return 3000; }

}  // namespace dunlin::suite
