#pragma once

#include "backend/cuda/attention/attend_call.h"
#include "backend/cuda/runtime.h"

// The three ways to attend.
namespace dunlin::cuda {

// Row by row, for the `rows` rows of the runs that do not share blocks. The device splits their keys into at most
// `pieces` parts in all, in proportion to their lengths.
void attend_by_row(Stream& stream, const AttendCall& call, int rows, int pieces, Parts parts);

// Densely, in tiles of (row, query head) pairs. A span has a job for each tile, piece and KV head, and a split one has
// a part for each row and piece.
constexpr int kDenseTilePairs = 128;
constexpr int kHopperTilePairs = 192;
void attend_densely(Stream& stream, const AttendCall& call, const Spans& spans, Parts parts);
void attend_densely_on_hopper(Stream& stream, const AttendCall& call, const Spans& spans, Parts parts);
// Here a span has a job for each row.
void merge_dense_parts(Stream& stream, const AttendCall& call, const Spans& spans, Parts parts);

// Sparsely, block by block: each gathers the queries that chose it. A query is a unit of a row. A span has a job for
// each row, and its units' GatherJobs start at `first_scratch`.
constexpr int kJobReaders = 128;

struct alignas(8) BlockReader {
  int query;
  uint16_t rank;  // of the block in the query's list
  uint16_t last_token;
};

struct alignas(16) GatherJob {
  int page, first_reader, readers;
  uint16_t kv_head, tokens;
};

// No unit of a span needs more.
constexpr int most_gather_jobs(int rows, int blocks, int top_blocks) {
  return rows * top_blocks / kJobReaders + std::min(blocks, rows * top_blocks);
}

// Queries and results are 16-bit, in the order of mma()'s fragments. F16 holds any block's sum of FP8 values.
struct GatherScratch {
  uint16_t* queries = nullptr;   // [query, head, channel]
  uint16_t* results = nullptr;   // [query, rank, head, channel]
  PartTotals* totals = nullptr;  // [query, rank, head]
  BlockReader* readers = nullptr;
  GatherJob* jobs = nullptr;
};

void sort_queries_by_block(Stream& stream, const AttendCall& call, const Spans& spans, const GatherScratch& scratch);
void attend_by_block(Stream& stream, const AttendCall& call, int jobs, const GatherScratch& scratch, bool wgmma);
void merge_block_results(Stream& stream, const AttendCall& call, const Spans& spans, const GatherScratch& scratch);

}  // namespace dunlin::cuda
