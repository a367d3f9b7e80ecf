// The real server and engine, with each reply's tokens dictated by the test that started it: see tests/e2e/scripted.py.
// Its argument is a JSON object of settings, and it talks in lines of JSON.
#include <unistd.h>

#include <iostream>
#include <map>
#include <thread>

#include "engine/engine.h"
#include "server/api.h"

namespace dunlin {
namespace {

void tell(const Json& message) { std::cout << message.dump() << '\n' << std::flush; }

class ScriptedExecutor final : public Executor {
 public:
  explicit ScriptedExecutor(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  int depth() const override { return 1; }

  void launch(const Step& step) override {
    for (const SlotStart& start : step.starts) scripts_[start.slot] = ask_for_reply(start.tokens);
    for (const Segment& segment : step.segments) {
      if (segment.outputs == 0) continue;
      Script& script = scripts_.at(segment.slot);
      std::this_thread::sleep_for(script.pause);
      result_.push_back({.token = {.token = script.tokens[std::min(script.next++, script.tokens.size() - 1)]}});
    }
  }

  // A token that its mask forbids is replaced by the lowest that it allows.
  void sample(std::span<const RowMask> masks) override {
    for (const RowMask& mask : masks) {
      TokenId& token = result_.at(mask.row).token.token;
      if (!mask.allows(token)) token = mask.next_allowed(0);
    }
  }

  StepResult collect() override { return std::exchange(result_, {}); }

 private:
  struct Script {
    std::vector<TokenId> tokens;
    std::chrono::duration<double> pause;
    size_t next = 0;
  };

  Script ask_for_reply(const std::vector<TokenId>& prompt) const {
    tell({{"prompt", tokenizer_.decode(prompt, false)}, {"prompt_ids", prompt}});
    std::string line;
    std::getline(std::cin, line);
    const Json answer = Json::parse(line);
    Script script{tokenizer_.encode(answer.at("reply").get<std::string>(), false),
                  std::chrono::duration<double>(answer.at("pause").get<double>())};
    script.tokens.push_back(*tokenizer_.eos_token());
    tell({{"reply_ids", script.tokens}});
    return script;
  }

  Tokenizer tokenizer_;
  std::map<int, Script> scripts_;
  StepResult result_;
};

std::unique_ptr<ServedModel> scripted_model(const Json& settings) {
  const std::string folder = settings.at("folder");
  ModelCard card{.names = {"scripted"}};
  if (folder.empty()) {
    card.tokenizer = Tokenizer::bytes();
    card.chat_template = ChatTemplate::from_source(settings.at("template").get<std::string>(), "the test's template");
    card.chat = {.reasoning = Markup::kMiniMaxM3, .calls = Markup::kMiniMaxM3};
  } else {
    card.tokenizer = Tokenizer::load(folder);
    card.chat_template = ChatTemplate::load(folder);
  }
  const EngineLimits limits{.vocab_size = card.tokenizer->vocab_size(),
                            .max_model_len = settings.at("max_model_len"),
                            .max_sequences = 16,
                            .max_step_rows = 1 << 20,
                            .max_step_outputs = 16,
                            .pages = 1 << 16};
  auto engine = std::make_unique<Engine>(std::make_unique<ScriptedExecutor>(*card.tokenizer), limits);
  return std::make_unique<ServedModel>(std::move(card), std::move(engine));
}

}  // namespace
}  // namespace dunlin

int main(int, char** arguments) try {
  using namespace dunlin;
  const Json settings = Json::parse(arguments[1]);
  HttpServer server("127.0.0.1", 0, {.silent_time = std::chrono::milliseconds(settings.at("silent_ms").get<int>())});
  Api api(server, settings.at("api_keys").get<std::vector<std::string>>());
  const bool is_loading = settings.at("loading");
  if (!is_loading) api.serve(scripted_model(settings));
  tell({{"port", server.port()}});
  if (std::string line; is_loading && std::getline(std::cin, line)) api.serve(scripted_model(settings));
  pause();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
