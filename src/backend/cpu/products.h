#pragma once

#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/packed_matrix.h"
#include "backend/host/buffers.h"

namespace dunlin::cpu {

// Linear layers and experts: groups the rows, converts them to operands and deals the tiles to threads.
class Products {
 public:
  Products(const Kernels& kernels, const BackendPlan& plan, host::Arena& arena, host::ThreadPool& pool);

  void linear(const host::Floats& in, int rows, const PackedMatrix& matrix, const host::Floats& out);
  void experts(const host::Floats& in, int rows, const MlpLayer& layer, const Routing* routing,
               const host::Floats& out);

 private:
  struct Member {
    int row;
    float weight;
  };

  // Rows that meet the same weights. Their operands are stored block by block: all rows' first kBlockDepth inputs,
  // then all rows' next.
  struct Group {
    const Mlp* mlp;
    std::span<const Member> members;
    uint8_t* inputs;
    uint8_t* hidden;

    int rows() const { return static_cast<int>(members.size()); }
  };

  void start_groups(int rows);
  void add_groups(const Mlp* mlp, std::span<const Member> members, int depth);
  void add_routed_groups(int rows, const MlpLayer& layer, const Routing& routing, int depth);
  void convert_inputs(const host::Floats& in, int depth);
  void compute_hidden(const GatedActivation& activation);
  void multiply_tile(const PackedMatrix& matrix, int tile, const uint8_t* operands, int rows, float* sums) const;
  void write_tile(const PackedMatrix& matrix, int tile, const Group& group, const float* sums, const host::Floats& out,
                  bool accumulate) const;
  size_t operand_offset(int rows, int row, int input) const;

  const Kernels& kernels_;
  host::ThreadPool& pool_;
  uint8_t* inputs_;
  uint8_t* hidden_;
  std::vector<float*> sums_;  // two tiles for each thread

  std::vector<Member> all_rows_;
  std::vector<std::vector<Member>> routed_rows_;
  std::vector<Group> groups_;
  size_t inputs_used_ = 0;
  size_t hidden_used_ = 0;
  std::vector<std::pair<const Group*, int>> tasks_;
};

}  // namespace dunlin::cpu
