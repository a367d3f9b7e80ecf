#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace dunlin {

// A model's Jinja chat template, rendered as transformers' apply_chat_template does. Copies share their state, and
// rendering is safe from any thread.
class ChatTemplate {
 public:
  // Reads chat_template.jinja, or else the template in tokenizer_config.json or chat_template.json. Empty if the model
  // has none. Throws an Error, with file and line, for a template that is wrong or uses Jinja that is not supported.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder);

  // `name` stands for the source in errors.
  static ChatTemplate from_source(std::string_view source, std::string_view name);

  // The same, with the bos_token, eos_token and the like of the model in `folder`.
  static ChatTemplate for_model(const std::filesystem::path& folder, std::string_view source, std::string_view name);

  // Goes with Tokenizer::bytes().
  static ChatTemplate builtin();

  // `variables` is an object: `messages`, and optionally `tools`, `add_generation_prompt` and whatever else the
  // template reads. The model's bos_token, eos_token and the like are added. With `continue_final_message` the prompt
  // ends inside the last message. Throws an Error if the template refuses the conversation or fails on it.
  std::string render(const Json& variables, bool continue_final_message = false) const;

 private:
  struct State;
  explicit ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace dunlin
