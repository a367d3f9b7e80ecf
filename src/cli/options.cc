#include "cli/options.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <ranges>

#include "base/error.h"
#include "base/json.h"
#include "cli/chat.h"
#include "cli/selftest.h"
#include "cli/serve.h"

namespace dunlin {
namespace {

template <class Value>
using Words = std::vector<std::pair<std::string_view, Value>>;

const Words<CacheChoice> kCacheTypes{{"auto", CacheChoice::kAuto},
                                     {"bfloat16", CacheChoice::kBf16},
                                     {"bf16", CacheChoice::kBf16},
                                     {"fp8", CacheChoice::kFp8},
                                     {"fp8_e4m3", CacheChoice::kFp8}};
const Words<Device> kDevices{
    {"auto", Device::kAuto}, {"cuda", Device::kCuda}, {"cpu", Device::kCpu}, {"reference", Device::kReference}};
const Words<LoadFormat> kLoadFormats{
    {"auto", LoadFormat::kAuto}, {"safetensors", LoadFormat::kAuto}, {"dummy", LoadFormat::kDummy}};

// vLLM's names.
const Words<Markup> kReasoningParsers{
    {"minimax_m3", Markup::kMiniMaxM3}, {"qwen3", Markup::kQwen3}, {"none", Markup::kNone}};
const Words<Markup> kToolCallParsers{
    {"minimax_m3", Markup::kMiniMaxM3}, {"hermes", Markup::kQwen3}, {"none", Markup::kNone}};

template <class Value>
std::string list_words(const Words<Value>& words) {
  return fmt::to_string(fmt::join(words | std::views::keys, "|"));
}

template <class Value>
Value read_word(const std::string& text, const Words<Value>& words) {
  for (const auto& [word, value] : words) {
    if (word == text) return value;
  }
  fail("must be one of {}, not '{}'", list_words(words), text);
}

// vLLM's suffixes: k, m, g and t are powers of 1000, and K, M, G and T of 1024.
uint64_t read_count(const std::string& text, uint64_t least, uint64_t most) {
  constexpr std::string_view kSuffixes = "kmgtKMGT";
  const size_t suffix = text.empty() ? std::string_view::npos : kSuffixes.find(text.back());
  const char* end = text.data() + text.size();
  uint64_t count = 0;
  bool valid = false;
  if (suffix == std::string_view::npos) {
    valid = std::from_chars(text.data(), end, count) == std::from_chars_result{end};
  } else {
    double number = 0;
    valid = std::from_chars(text.data(), end - 1, number, std::chars_format::fixed) == std::from_chars_result{end - 1};
    number = std::round(number * std::pow(suffix < 4 ? 1000 : 1024, suffix % 4 + 1));
    valid = valid && number >= 0 && number < 0x1p63;
    if (valid) count = static_cast<uint64_t>(number);
  }
  if (!valid || count < least || count > most)
    fail("must be a whole number from {} to {}, not '{}'", least, most, text);
  return count;
}

int read_int(const std::string& text, int least = 1, int most = INT32_MAX) {
  return static_cast<int>(read_count(text, least, most));
}

// NaN unless all of the text is a number.
double read_number(const std::string& text) {
  const char* end = text.data() + text.size();
  double value = 0;
  return std::from_chars(text.data(), end, value) == std::from_chars_result{end} ? value : NAN;
}

float read_temperature(const std::string& text) {
  const double value = read_number(text);
  if (value == 0 || (value >= 0.01 && value <= 1000)) return static_cast<float>(value);
  fail("must be 0, or a number from 0.01 to 1000, not '{}'", text);
}

double read_share(const std::string& text) {
  const double value = read_number(text);
  if (value > 0 && value <= 1) return value;
  fail("must be a number above 0 and at most 1, not '{}'", text);
}

void read_attention_config(const std::string& text, EngineOptions& options) {
  const Json config = Json::parse(text, nullptr, false);
  if (!config.is_object()) fail(R"(must be a JSON object, such as '{{"indexer_kv_dtype": "fp8"}}')");
  for (const auto& [key, value] : config.get_ref<const Json::object_t&>()) {
    if (key != "indexer_kv_dtype") fail("has the unknown key '{}'. The only key is indexer_kv_dtype", key);
    options.indexer_kv_dtype = read_word(value.is_string() ? value.get<std::string>() : value.dump(), kCacheTypes);
  }
}

// A flag with one value. `read` throws an Error for a bad one. Where a flag is repeated, the last wins.
CLI::Option* add_flag(CLI::App& command, const std::string& name, const std::string& form, const std::string& help,
                      const std::function<void(const std::string&)>& read) {
  const auto read_all = [name, read](const CLI::results_t& values) {
    try {
      for (const std::string& value : values) read(value);
    } catch (const Error& error) {
      throw CLI::ValidationError(name + " " + error.what());
    }
    return true;
  };
  return command.add_option(name, CLI::callback_t(read_all), help)->type_name(form)->take_all();
}

void add_device_options(CLI::App& command, DeviceOptions& options) {
  add_flag(command, "--device", list_words(kDevices),
           "auto takes a GPU if there is one; reference is slow, plain float32", [&](auto& text) {
             if (text.starts_with("cuda:")) fail("takes no number. Choose the GPU with CUDA_VISIBLE_DEVICES");
             options.kind = read_word(text, kDevices);
           });
  add_flag(command, "--threads", "N",
           "Threads that compute or, with a GPU, load weights and run checks (default: all cores allowed; with a GPU, "
           "up to 16)",
           [&](auto& text) { options.threads = read_int(text, 1, 4096); });
  command.add_flag("--portable-kernels", options.portable_kernels,
                   "Use only the kernels that run on every supported GPU");
}

void add_gpu_options(CLI::App& command, EngineOptions& options) {
  add_flag(command, "--gpu-memory-utilization", "X", "Share of the GPU's memory to use (default: 0.9, or what is free)",
           [&](auto& text) { options.gpu_memory_utilization = read_share(text); });
  command.add_flag("--enforce-eager", options.enforce_eager, "Launch each kernel by itself, with no CUDA graphs");
  add_flag(command, "--max-cudagraph-capture-size", "N", "Most sequences of a decode step that replays as a CUDA graph",
           [&](auto& text) { options.max_cudagraph_capture_size = read_int(text, 0); })
      ->default_str(std::to_string(kDefaultLargestGraph));
}

void add_chat_format_options(CLI::App& command, EngineOptions& options) {
  add_flag(command, "--reasoning-parser", list_words(kReasoningParsers),
           "The tags around reasoning (default: the model's)",
           [&](auto& text) { options.reasoning_parser = read_word(text, kReasoningParsers); });
  add_flag(command, "--chat-template", "FILE", "A Jinja template, or its text, in place of the model's",
           [&](auto& text) {
             if (text.empty()) fail("must not be empty");
             options.chat_template = text;
           });
  add_flag(command, "--default-chat-template-kwargs", "JSON",
           R"(Variables that a request can overrule: '{"thinking_mode": "enabled"}')", [&](auto& text) {
             if (!Json::parse(text, nullptr, false).is_object()) {
               fail(R"(must be a JSON object, such as '{{"thinking_mode": "enabled"}}')");
             }
             options.template_variables = text;
           });
}

void add_engine_options(CLI::App& command, EngineOptions& options) {
  command.add_option("MODEL,--model", options.model, "A checkpoint folder, a Hugging Face id, or builtin:m3-mini")
      ->capture_default_str();
  command.add_option("--revision", options.revision, "The branch, tag or commit of a Hugging Face id")
      ->capture_default_str()
      ->take_last();
  add_flag(command, "--load-format", list_words(kLoadFormats),
           "dummy makes seeded random weights from the config alone",
           [&](auto& text) { options.load_format = read_word(text, kLoadFormats); });
  add_flag(command, "--seed", "N", "Seeds dummy weights, and requests that bring no seed", [&](auto& text) {
    options.seed = read_count(text, 0, UINT64_MAX);
  })->default_str(std::to_string(options.seed));
  add_device_options(command, options.device);
  add_flag(command, "--max-model-len", "N",
           "Most tokens of prompt and reply, such as 128k or 128K (default: the most that fit)", [&](auto& text) {
             options.max_model_len = text == "auto" || text == "-1" ? std::nullopt : std::optional(read_int(text));
           });
  add_flag(command, "--max-num-seqs", "N", "Most sequences running at once", [&](auto& text) {
    options.max_num_seqs = read_int(text, 1, 1 << 16);
  })->default_str(std::to_string(options.max_num_seqs));
  add_flag(
      command, "--max-num-batched-tokens", "N",
      fmt::format("Most tokens in one step (default: {} on a GPU, {} on a CPU)", kGpuBatchedTokens, kCpuBatchedTokens),
      [&](auto& text) { options.max_num_batched_tokens = read_int(text, 1, 1 << 20); });
  add_flag(command, "--kv-cache-dtype", list_words(kCacheTypes), "How keys and values are stored",
           [&](auto& text) { options.kv_cache_dtype = read_word(text, kCacheTypes); });
  add_flag(command, "--kv-cache-memory-bytes", "N", "Size of the KV cache, such as 4G (default: from free memory)",
           [&](auto& text) { options.kv_cache_memory_bytes = read_count(text, 1, uint64_t{1} << 50); });
  add_flag(command, "--attention-config", "JSON", R"(How index keys are stored: '{"indexer_kv_dtype": "fp8"}')",
           [&](auto& text) { read_attention_config(text, options); });
  add_flag(command, "--attention-config.indexer-kv-dtype", list_words(kCacheTypes), "The same, without JSON",
           [&](auto& text) { options.indexer_kv_dtype = read_word(text, kCacheTypes); });
  add_gpu_options(command, options);
  add_chat_format_options(command, options);
}

CLI::Option* add_list(CLI::App& command, const std::string& name, std::vector<std::string>& values,
                      const std::string& help) {
  return command.add_option(name, values, help)->check([](const std::string& value) {
    return std::string(value.empty() ? "must not be empty" : "");
  });
}

}  // namespace

void add_serve_command(CLI::App& app) {
  const auto options = std::make_shared<ServeOptions>();
  CLI::App& command = *app.add_subcommand("serve", "Serve a model over OpenAI's and Anthropic's HTTP APIs");
  add_engine_options(command, options->engine);
  add_flag(command, "--host", "ADDRESS", "Where to listen; 0.0.0.0 is every interface", [options](auto& text) {
    if (text.empty()) fail("must not be empty");
    options->host = text;
  })->default_str(options->host);
  add_flag(command, "--port", "N", "0 picks a free port", [options](auto& text) {
    options->port = read_int(text, 0, 65535);
  })->default_str(std::to_string(options->port));
  const std::array lists{
      add_list(command, "--served-model-name", options->served_names, "The model's names in the API (default: MODEL)"),
      add_list(command, "--api-key", options->api_keys, "Keys, one of which a request must bring")};
  command.add_flag("--skip-tokenizer-init", options->skip_tokenizer, "Take and give token ids, with no tokenizer");
  add_flag(command, "--tool-call-parser", list_words(kToolCallParsers),
           "The syntax of tool calls; hermes is Qwen3's (default: the model's)",
           [options](auto& text) { options->engine.tool_call_parser = read_word(text, kToolCallParsers); });
  command.add_flag("--enable-auto-tool-choice", options->engine.needs_tool_calls,
                   "Refuse to start unless tool calls can be parsed. Where they can, they always are");
  command.callback([options, lists, &command] {
    for (const CLI::Option* list : lists) {
      if (list->count() > 1 && command.count("MODEL") == 0) {
        throw CLI::ValidationError(list->get_name() + " takes every word that follows it. Put MODEL before it");
      }
    }
    serve(*options);
  });
}

void add_chat_command(CLI::App& app) {
  const auto options = std::make_shared<ChatOptions>();
  CLI::App& command = *app.add_subcommand("chat", "Talk to a model in the terminal");
  add_engine_options(command, options->engine);
  command.add_option("--system-prompt", options->system_prompt, "Instructions that open the conversation")->take_last();
  add_flag(command, "--temperature", "X", "0 always takes the likeliest token (default: the model's)",
           [options](auto& text) { options->temperature = read_temperature(text); });
  add_flag(command, "--max-tokens", "N", "Most tokens in a reply (default: until the context is full)",
           [options](auto& text) { options->max_tokens = read_int(text); });
  command.callback([options] {
    if (!chat(*options)) throw CLI::RuntimeError(1);
  });
}

void add_selftest_command(CLI::App& app) {
  const auto options = std::make_shared<SelftestOptions>();
  CLI::App& command = *app.add_subcommand("selftest", "Check each operation on a device, and time it");
  add_device_options(command, options->device);
  command.add_flag("--json", options->json, "Print the results as JSON");
  command.add_flag("--checks-only", options->checks_only, "Time nothing");
  add_flag(command, "--only", "PATTERN", "Only names that contain one of these, such as 'linear,sparse*fp8'",
           [options](auto& text) { options->only = text; });
  command.callback([options] {
    if (!selftest(*options)) throw CLI::RuntimeError(1);
  });
}

}  // namespace dunlin
