#include "cli/bench.h"

#include <CLI/CLI.hpp>

#include "base/error.h"
#include "base/log.h"
#include "bench/fixed_length.h"
#include "checkpoint/hub.h"

namespace dunlin {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxRequests = 10'000'000;
constexpr int kMaxLength = 1 << 24;

struct BenchFlags {
  bench::FixedLengthOptions options;
  std::optional<int> num_prompts, num_warmups;
  std::string dataset_name;
  bool trust_remote_code = false;
};

// Unlike CLI::Range, this refuses NaN.
CLI::Validator between(double least, double most) {
  const auto check = [=](const std::string& text) {
    double value = 0;
    const bool valid = CLI::detail::lexical_cast(text, value) && value >= least && value <= most;
    return valid ? "" : fmt::format("must be from {} to {}, not '{}'", least, most, text);
  };
  return {check, ""};
}

void add_server_flags(CLI::App& command, BenchFlags& flags) {
  bench::FixedLengthOptions& options = flags.options;
  command.option_defaults()->group("Server");
  command.add_option("--base-url", options.base_url, "Such as http://127.0.0.1:8000")->required();
  command.add_option("--endpoint", options.endpoint, "The route; /v1/chat/completions works too")
      ->capture_default_str()
      ->check([](const std::string& path) {
        return path.starts_with('/') && path.ends_with("/completions") ? ""
                                                                       : "must be a path that ends in /completions";
      });
  command.add_option("--backend", options.backend, "A label in the result; openai-chat also chooses the chat route")
      ->capture_default_str()
      ->check(CLI::IsMember({"dunlin", "llama.cpp", "openai", "openai-chat", "sglang", "vllm"}));
  command.add_option("--api-key", options.api_key, "Sent as a bearer token")->envname("OPENAI_API_KEY");
  command.add_option("--model", options.model, "The model's name (default: the first that the server lists)");
  command.add_option("--served-model-name", options.served_model_name, "Its name in requests, if that differs");
  command.add_option("--tokenizer", options.tokenizer_id,
                     "A folder or Hugging Face id (default: --model if it is a folder, or else the server's)");
  command.add_flag("--trust-remote-code", flags.trust_remote_code, "Accepted for compatibility; no such code is run");
}

void add_workload_flags(CLI::App& command, BenchFlags& flags) {
  bench::WorkloadOptions& workload = flags.options.workload;
  command.option_defaults()->group("Workload");
  command.add_option("--dataset-name", flags.dataset_name, "The only one is random")->check(CLI::IsMember({"random"}));
  command
      .add_option("--num-prompts", flags.num_prompts, "Requests to measure (default: 10 x --max-concurrency, or 10)")
      ->check(between(1, kMaxRequests));
  command.add_option("--random-input-len", workload.input_len, "Tokens in a prompt")
      ->capture_default_str()
      ->check(between(1, kMaxLength));
  command.add_option("--random-output-len", workload.output_len, "Tokens in a reply")
      ->capture_default_str()
      ->check(between(1, kMaxLength));
  command.add_option("--random-range-ratio", workload.range_ratio, "Lengths are drawn from this share of each upwards")
      ->capture_default_str()
      ->check(between(0, 1));
  command.add_option("--seed", workload.seed, "Seeds lengths, prompts and arrivals")
      ->capture_default_str()
      ->check(between(0, UINT32_MAX));
  command.add_flag("--use-chat-template", workload.use_chat_template, "Wrap each prompt as a user's message");
  command.add_flag("--ignore-eos,!--no-ignore-eos", flags.options.ignore_eos,
                   "Ask for replies of full length (default)");
}

void add_load_flags(CLI::App& command, BenchFlags& flags) {
  bench::FixedLengthOptions& options = flags.options;
  command.option_defaults()->group("Load");
  command.add_option("--max-concurrency", options.max_concurrency, "Most requests in flight (default: no limit)")
      ->check(between(1, kMaxRequests / 10.0));
  command.add_option("--request-rate", options.request_rate, "Mean arrivals a second")
      ->capture_default_str()
      ->check(between(0.001, std::numeric_limits<double>::infinity()));
  command
      .add_option("--burstiness", options.burstiness, "With a rate: 1 is Poisson, less is burstier, more is steadier")
      ->capture_default_str()
      ->check(between(0.001, 1e9));
  command.add_option("--num-warmups", flags.num_warmups, "Unmeasured requests (default: 2 x --max-concurrency, or 2)")
      ->check(between(0, kMaxRequests));
  command.add_option("--request-timeout", options.request_timeout, "Seconds after which a request fails")
      ->capture_default_str()
      ->check(between(0.001, 1e6));
}

void add_result_flags(CLI::App& command, bench::FixedLengthOptions& options) {
  command.option_defaults()->group("Result");
  command.add_option("--percentile-metrics", options.latencies, "The latencies to report (default: all)")
      ->delimiter(',')
      ->take_all()
      ->check(CLI::IsMember(options.latencies));
  command.add_flag("--save-result", options.save_result, "Write InferenceX's raw JSON; the next three imply it");
  command.add_flag("--save-detailed", options.save_detailed, "Add each request's times, text and error");
  command.add_option("--result-dir", options.result_dir, "Its folder (default: the current one)");
  command.add_option("--result-filename", options.result_filename, "Its name (default: bench-DATE.json)");
  command.add_flag("!--disable-tqdm", options.show_progress, "Show no progress");
}

void find_tokenizer(bench::FixedLengthOptions& options) {
  std::string& name = options.tokenizer_id;
  std::error_code ignored;
  if (name.empty() && !options.model.empty() && fs::exists(fs::path(options.model) / "tokenizer.json", ignored)) {
    name = options.model;
  }
  if (name.empty()) return;
  options.tokenizer_folder = fs::is_directory(name) ? fs::path(name) : hub_snapshot(name, "main", HubFiles::kTokenizer);
}

void run_bench(const CLI::App& command, BenchFlags flags) {
  bench::FixedLengthOptions& options = flags.options;
  const int concurrency = options.max_concurrency.value_or(1);
  options.workload.num_prompts = flags.num_prompts.value_or(10 * concurrency);
  options.num_warmups = flags.num_warmups.value_or(2 * concurrency);
  options.save_result |= options.save_detailed || !options.result_dir.empty() || !options.result_filename.empty();
  if (options.backend == "openai-chat" && command.count("--endpoint") == 0) options.endpoint = "/v1/chat/completions";
  if (options.burstiness != 1 && std::isinf(options.request_rate)) fail("--burstiness needs a finite --request-rate");
  if (flags.trust_remote_code) log::info("--trust-remote-code changes nothing: a model's code is never run");
  find_tokenizer(options);
  bench::run_fixed_length(options);
}

}  // namespace

void add_bench_command(CLI::App& app) {
  const auto flags = std::make_shared<BenchFlags>();
  CLI::App& command = *app.add_subcommand("bench", "Measure an OpenAI-compatible server with random prompts");
  command.option_defaults()->take_last();
  add_server_flags(command, *flags);
  add_workload_flags(command, *flags);
  add_load_flags(command, *flags);
  add_result_flags(command, flags->options);
  command.callback([flags, &command] { run_bench(command, *flags); });
}

}  // namespace dunlin
