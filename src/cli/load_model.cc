#include "cli/load_model.h"

#include <filesystem>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub.h"
#include "cli/start_engine.h"
#include "server/request_fields.h"

namespace dunlin {
namespace {

namespace fs = std::filesystem;

fs::path download(const std::string& id, const std::string& revision, HubFiles files) {
  try {
    return hub_snapshot(id, revision, files);
  } catch (const Error& error) {
    fail("{}\nMODEL can also be a folder, or {}, which needs no download", error.what(), kMiniModel);
  }
}

// "models/m3" has the form of a hub id, but beside a folder called "models" it is a mistyped path.
bool is_on_hub(const std::string& model) {
  if (fs::exists(model)) return false;
  if (model.starts_with("builtin:")) fail("There is no model {}. The only built-in one is {}", model, kMiniModel);
  if (!is_hub_id(model) || fs::is_directory(fs::path(model).parent_path())) {
    fail("There is no folder '{}'. MODEL is a checkpoint folder, a Hugging Face id such as owner/name, or {}", model,
         kMiniModel);
  }
  return true;
}

// As in vLLM, a value with Jinja's braces or a line break is the template itself. `folder` is empty for the built-in
// model.
ChatTemplate given_template(const std::string& value, const fs::path& folder) {
  std::error_code unusable_name;
  const bool is_file = fs::exists(value, unusable_name) || value.find_first_of("{}\n") == std::string::npos;
  const std::string source = is_file ? read_text_file(value) : value;
  const std::string name = is_file ? value : "--chat-template";
  return folder.empty() ? ChatTemplate::from_source(source, name) : ChatTemplate::for_model(folder, source, name);
}

ChatSettings chat_settings(const EngineOptions& options) try {
  ChatSettings settings{.reasoning = options.reasoning_parser, .calls = options.tool_call_parser};
  if (!options.template_variables.empty()) {
    read_default_variables(Field(parse_request_json(options.template_variables)), settings);
  }
  return settings;
} catch (const Error& error) {
  fail("--default-chat-template-kwargs: {}", error.what());
}

// Before the weights are read, which can take minutes.
void check_chat_options(const EngineOptions& options, const ModelCard& card) {
  if (!card.tokenizer || !card.chat_template) {
    if (options.reasoning_parser || options.tool_call_parser || options.needs_tool_calls ||
        !options.chat_template.empty() || !options.template_variables.empty()) {
      fail("The options for parsers, tools and chat templates need {}",
           card.tokenizer ? "a chat template. Give one with --chat-template"
                          : "the tokenizer. Leave out --skip-tokenizer-init");
    }
    return;
  }
  const ChatFormat format(*card.chat_template, *card.tokenizer, card.chat);
  if (options.needs_tool_calls && format.call_markup() == Markup::kNone) {
    fail("--enable-auto-tool-choice needs a --tool-call-parser other than none for this model");
  }
  const auto whose = [](Markup markup) {
    return markup == Markup::kNone ? "not parsed" : markup == Markup::kQwen3 ? "parsed as Qwen3's" : "parsed as M3's";
  };
  log::info("Reasoning is {}, and tool calls are {}", whose(format.reasoning_markup()), whose(format.call_markup()));
}

void load_text(const EngineOptions& options, const fs::path& folder, TextNeeds needs, ModelCard& card) {
  if (needs == TextNeeds::kNone) return;
  if (!fs::exists(folder / "tokenizer.json")) {
    fail("{} has no tokenizer.json. Add the model's tokenizer, or serve token ids with --skip-tokenizer-init",
         folder.string());
  }
  card.tokenizer = Tokenizer::load(folder);
  card.chat_template =
      options.chat_template.empty() ? ChatTemplate::load(folder) : given_template(options.chat_template, folder);
  if (card.chat_template) return;
  if (needs == TextNeeds::kChatTemplate) {
    fail(
        "{} has no chat template. Choose a chat model, give a --chat-template, or use `dunlin serve` and "
        "/v1/completions",
        folder.string());
  }
  log::warning("The model has no chat template, so /v1/chat/completions will refuse requests");
}

Checkpoint open_mini(const EngineOptions& options, TextNeeds needs, ModelCard& card) {
  log::warning("{} is a miniature M3 with random weights: its replies are noise", kMiniModel);
  if (needs != TextNeeds::kNone) {
    card.tokenizer = Tokenizer::bytes();
    card.chat_template =
        options.chat_template.empty() ? ChatTemplate::builtin() : given_template(options.chat_template, {});
  }
  check_chat_options(options, card);
  return mini_checkpoint(options.seed);
}

Checkpoint open_folder(const EngineOptions& options, const ChosenDevice& device, bool on_hub, TextNeeds needs,
                       ModelCard& card) {
  const fs::path folder =
      on_hub ? download(options.model, options.revision, HubFiles::kNoWeights) : fs::path(options.model);
  const bool dummy = options.load_format == LoadFormat::kDummy;
  // Dummy weights cost nothing until read, so they also check a config before its weights are fetched.
  Checkpoint checkpoint = dummy || on_hub ? open_dummy_checkpoint(folder, options.seed) : open_checkpoint(folder);
  load_text(options, folder, needs, card);
  check_chat_options(options, card);
  if (dummy) log::warning("--load-format dummy: the weights are random, so replies are noise");
  if (dummy || !on_hub) return checkpoint;
  check_engine_fits(options, device, checkpoint.config, checkpoint.weights);
  return open_checkpoint(download(options.model, folder.filename().string(), HubFiles::kAll));
}

}  // namespace

std::unique_ptr<ServedModel> load_model(const EngineOptions& options, std::vector<std::string> names, TextNeeds needs) {
  const bool is_mini = options.model == kMiniModel;
  const bool on_hub = !is_mini && is_on_hub(options.model);
  if (!on_hub && options.revision != EngineOptions().revision) {
    fail("--revision applies to a Hugging Face id, which {} is not", options.model);
  }
  const ChosenDevice device = choose_device(options.device);
  if (names.empty()) names = {options.model};
  ModelCard card{.names = std::move(names), .seed = options.seed, .chat = chat_settings(options)};
  const Checkpoint checkpoint =
      is_mini ? open_mini(options, needs, card) : open_folder(options, device, on_hub, needs, card);
  card.defaults = checkpoint.config.generation;
  if (card.tokenizer && card.tokenizer->vocab_size() > checkpoint.config.vocab_size) {
    log::warning("The tokenizer has {} tokens but the model only {}: a prompt with any of the others will be refused",
                 card.tokenizer->vocab_size(), checkpoint.config.vocab_size);
  }
  return std::make_unique<ServedModel>(std::move(card),
                                       start_engine(options, device, checkpoint.config, checkpoint.weights));
}

}  // namespace dunlin
