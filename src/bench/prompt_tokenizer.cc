#include "bench/prompt_tokenizer.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace dunlin::bench {
namespace {

template <class Document>
Document user_chat(const std::string& text) {
  return {{"messages", Document::array({{{"role", "user"}, {"content", text}}})}, {"add_generation_prompt", true}};
}

class LocalTokenizer final : public PromptTokenizer {
 public:
  explicit LocalTokenizer(const std::filesystem::path& folder) : folder_(folder), tokenizer_(Tokenizer::load(folder)) {}

  std::vector<TokenId> encode(const std::string& text) const override { return tokenizer_.encode(text, false); }
  std::string decode(const std::vector<TokenId>& ids) const override { return tokenizer_.decode(ids, false); }
  int vocab_size() const override { return tokenizer_.base_vocab_size(); }

  std::string as_user_message(const std::string& text) const override {
    if (!template_) template_ = ChatTemplate::load(folder_);
    if (!template_) fail("{} has no chat template; leave out --use-chat-template", folder_.string());
    return template_->render(user_chat<Json>(text));
  }

 private:
  std::filesystem::path folder_;
  Tokenizer tokenizer_;
  mutable std::optional<ChatTemplate> template_;  // read on first use, so that only its users need a readable one
};

class ServerTokenizer final : public PromptTokenizer {
 public:
  ServerTokenizer(Target target, const ServedModel& model)
      : target_(std::move(target)),
        model_(model.name),
        is_llama_cpp_(model.vocab_size.has_value()),
        vocab_size_(is_llama_cpp_ ? *model.vocab_size : probe_vocab_size()) {}

  std::vector<TokenId> encode(const std::string& text) const override {
    if (is_llama_cpp_) return ask<Ids>("/tokenize", {{"content", text}, {"add_special", false}}, "tokens");
    return ask<Ids>("/tokenize", {{"prompt", text}, {"add_special_tokens", false}}, "tokens");
  }

  std::string decode(const std::vector<TokenId>& ids) const override {
    return ask<std::string>("/detokenize", {{"tokens", ids}}, is_llama_cpp_ ? "content" : "prompt");
  }

  std::string as_user_message(const std::string& text) const override {
    const auto chat = user_chat<nlohmann::json>(text);
    return is_llama_cpp_ ? ask<std::string>("/apply-template", chat, "prompt")
                         : decode(ask<Ids>("/tokenize", chat, "tokens"));
  }

  int vocab_size() const override { return vocab_size_; }

 private:
  using Ids = std::vector<TokenId>;

  template <class Value>
  Value ask(const std::string& path, nlohmann::json question, const char* field) const {
    question["model"] = model_;
    try {
      return target_.post(path, question).at(field).get<Value>();
    } catch (const Error& error) {
      fail("{}. Give --tokenizer if the server cannot tokenize", error.what());
    } catch (const nlohmann::json::exception&) {
      fail("{} did not answer with `{}`. Give --tokenizer", target_.url(path), field);
    }
  }

  // No route gives the size, but an id past the end is refused or has no text.
  int probe_vocab_size() const {
    const Ids sample = encode("hello");
    if (sample.empty() || decode(sample).empty()) fail("the server's tokenizer loses text. Give --tokenizer");
    TokenId known = std::ranges::max(sample);
    TokenId unknown = 1 << 22;
    while (unknown - known > 1) {
      const TokenId middle = known + (unknown - known) / 2;
      (has_text(middle) ? known : unknown) = middle;
    }
    return known + 1;
  }

  bool has_text(TokenId id) const {
    try {
      return !decode({id}).empty();
    } catch (const Error&) {
      return false;
    }
  }

  Target target_;
  std::string model_;
  bool is_llama_cpp_;
  int vocab_size_;
};

}  // namespace

std::unique_ptr<PromptTokenizer> local_tokenizer(const std::filesystem::path& folder) {
  return std::make_unique<LocalTokenizer>(folder);
}

std::unique_ptr<PromptTokenizer> server_tokenizer(const Target& target, const ServedModel& model) {
  return std::make_unique<ServerTokenizer>(target, model);
}

}  // namespace dunlin::bench
