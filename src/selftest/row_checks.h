#pragma once

#include "selftest/suite.h"

namespace dunlin::suite {

double check_embed_and_keep(const Subject& subject);
double check_add_norm(const Subject& subject, int width);

Checks row_checks();

}  // namespace dunlin::suite
