#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace dunlin::bench {

struct WorkloadOptions {
  int num_prompts = 10;
  int input_len = 1024;
  int output_len = 128;
  double range_ratio = 1;  // lengths are drawn from this share of the nominal length, up to all of it
  uint32_t seed = 0;
  bool use_chat_template = false;
};

struct FixedLengthOptions {
  std::string base_url;
  std::string endpoint = "/v1/completions";
  std::string backend = "vllm";  // a label in the result
  std::string api_key;
  std::string model;                                      // the label in the result; empty for the server's own name
  std::string served_model_name;                          // the name in requests; empty for `model`
  std::string tokenizer_id;                               // the label in the result
  std::optional<std::filesystem::path> tokenizer_folder;  // without it, the server tokenizes

  WorkloadOptions workload;
  bool ignore_eos = true;
  int num_warmups = 0;
  std::optional<int> max_concurrency;
  double request_rate = std::numeric_limits<double>::infinity();
  double burstiness = 1;
  double request_timeout = 6 * 3600;  // seconds

  std::vector<std::string> latencies = {"ttft", "tpot", "itl", "e2el"};  // those to report
  bool show_progress = true;
  bool save_result = false;
  bool save_detailed = false;
  std::filesystem::path result_dir;
  std::filesystem::path result_filename;  // empty for one made from the date

  bool is_chat() const { return endpoint.ends_with("/chat/completions"); }
};

}  // namespace dunlin::bench
