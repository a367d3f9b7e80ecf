#pragma once

#include "selftest/suite.h"

namespace dunlin::suite {

std::vector<float> run_linear(const MakeBackend& make, const std::vector<MatrixView>& parts,
                              const std::vector<float>& in);

double check_every_code(const Subject& subject, WeightFormat format, float diagonal);

// One matrix, with a part of `outputs` rows in each format, times each count of rows.
double check_linear(const Subject& subject, const std::vector<WeightFormat>& formats, int outputs, int depth,
                    const std::vector<int>& row_counts, bool exact_inputs);

Checks linear_checks();

}  // namespace dunlin::suite
