#include "bench/fixed_length.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "bench/result.h"
#include "io/atomic_write.h"
#include "io/http.h"

namespace dunlin::bench {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxFailedPercent = 5;
constexpr int64_t kMaxPromptTokens = 2'000'000'000;  // all prompts are held in memory

// Refuses what would otherwise only fail after the run.
void check(const FixedLengthOptions& options) {
  if (options.is_chat() && options.workload.use_chat_template) {
    fail("the chat route applies the template itself; leave out --use-chat-template");
  }
  if (int64_t{options.workload.num_prompts} * options.workload.input_len > kMaxPromptTokens) {
    fail("--num-prompts times --random-input-len must be at most {} tokens", kMaxPromptTokens);
  }
  if (!options.save_result) return;
  const fs::path path = fs::absolute(fs::path(".") / options.result_dir / options.result_filename);
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error || access(path.parent_path().c_str(), W_OK) != 0 || (path.has_filename() && fs::is_directory(path))) {
    fail("cannot write the result to {}; change --result-dir or --result-filename", path.lexically_normal().string());
  }
}

// Asks the server only for what the options leave open.
ServedModel choose_model(const Target& target, const FixedLengthOptions& options) {
  const std::string& name = options.served_model_name.empty() ? options.model : options.served_model_name;
  if (!name.empty() && options.tokenizer_folder) return {name};
  const std::vector<ServedModel> models = target.models();
  if (name.empty()) return models.front();
  const auto listed = std::ranges::find(models, name, &ServedModel::name);
  return {name, (listed == models.end() ? models.front() : *listed).vocab_size};
}

std::string request_body(const FixedLengthOptions& options, const std::string& model, const Prompt& prompt) {
  Json body = {{"model", model}};
  if (options.is_chat()) {
    body["messages"] = Json::array({{{"role", "user"}, {"content", prompt.text}}});
  } else {
    body["prompt"] = prompt.text;
    body["best_of"] = 1;
    body["logprobs"] = nullptr;
  }
  body["temperature"] = 0.0;
  body["max_tokens"] = prompt.output_len;
  body["stream"] = true;
  body["stream_options"]["include_usage"] = true;
  if (options.ignore_eos) body["ignore_eos"] = true;
  return body.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void warm_up(Load load, int count, const std::string& body) {
  if (count == 0) return;
  log::info("Warming up with {} requests", count);
  load.label = "Warming up";
  load.arrival_times.assign(count, 0);
  load.body = [&](size_t) { return body; };
  const std::vector<Reply> replies = run_load(load).replies;
  const auto failed = count - std::ranges::count_if(replies, &Reply::ok);
  if (failed == 0) return;
  const std::string& cause = std::ranges::find_if_not(replies, &Reply::ok)->error;
  if (failed == count) fail("every warm-up request to {} failed: {}", load.url, cause);
  log::warning("{} of {} warm-up requests failed. The first: {}", failed, count, cause);
}

void report(const Result& result) {
  const FixedLengthOptions& options = result.options;
  fmt::print("{}", result_summary(result));
  std::fflush(stdout);
  for (const std::string& warning : result.metrics.warnings) log::warning("{}", warning);
  if (!options.save_result) return;
  const fs::path dated = fmt::format("bench-{}.json", result_date(result.load.start_unix));
  const fs::path path = options.result_dir / (options.result_filename.empty() ? dated : options.result_filename);
  write_file_atomically(path, result_json(result));
  log::info("Saved the result to {}", path.string());
}

}  // namespace

void run_fixed_length(FixedLengthOptions options) {
  const Target target(options.base_url, options.api_key);
  check(options);
  const ServedModel model = choose_model(target, options);
  if (options.model.empty()) options.model = model.name;
  const auto tokenizer =
      options.tokenizer_folder ? local_tokenizer(*options.tokenizer_folder) : server_tokenizer(target, model);
  const WorkloadOptions& workload = options.workload;
  log::info("Making {} prompts for {} with {}", workload.num_prompts, excerpt(model.name),
            options.tokenizer_folder ? "the tokenizer " + options.tokenizer_id : "the server's tokenizer");
  const std::vector<Prompt> prompts = make_prompts(workload, *tokenizer, options.show_progress);
  // Made ahead, so that writing a long prompt does not hold up the event loop.
  std::vector<std::string> bodies;
  bodies.reserve(prompts.size());
  for (const Prompt& prompt : prompts) bodies.push_back(request_body(options, model.name, prompt));

  const Load load{
      .label = "Measuring",
      .url = target.url(options.endpoint),
      .api_key = target.api_key(),
      .arrival_times = arrival_times(workload.num_prompts, options.request_rate, options.burstiness, workload.seed),
      .body = [&](size_t number) { return std::move(bodies[number]); },
      .max_concurrency = options.max_concurrency.value_or(workload.num_prompts),
      .request_timeout = options.request_timeout,
      .show_progress = options.show_progress,
  };
  warm_up(load, options.num_warmups, bodies.front());

  log::info("Measuring {} requests, at most {} at a time", prompts.size(), load.max_concurrency);
  const std::optional<int64_t> hits_before = target.prefix_cache_hits();
  LoadResult measured = run_load(load);
  std::optional<int64_t> hits = hits_before ? target.prefix_cache_hits() : std::nullopt;
  if (hits) *hits -= *hits_before;

  const Metrics metrics = measure({prompts, *tokenizer, options.ignore_eos}, measured, hits);
  report({options, prompts, measured, metrics});
  if (100 * metrics.failed > kMaxFailedPercent * workload.num_prompts) {
    fail("over {}% of the requests failed, so the figures are not valid", kMaxFailedPercent);
  }
}

}  // namespace dunlin::bench
