#include "server/api.h"

#include <fmt/ranges.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <algorithm>
#include <ctime>
#include <ranges>

#include "base/json.h"
#include "base/log.h"
#include "server/anthropic_answer.h"
#include "server/anthropic_request.h"
#include "server/openai_answer.h"
#include "server/openai_request.h"
#include "server/page.h"
#include "server/responses_request.h"

namespace dunlin {
namespace {

using ErrorWriter = HttpResponse (*)(const ApiError&);

template <class Action>
void answering_errors(Responder& client, ErrorWriter write_error, const Action& action) {
  try {
    action();
  } catch (const ApiError& error) {
    client.respond(write_error(error));
  } catch (const Error& error) {
    client.respond(write_error(ApiError(400, error.what())));
  } catch (const std::exception& error) {
    log::error("A request failed: {}", error.what());
    client.respond(write_error(ApiError(500, error.what())));
  }
}

struct Call {
  HttpServer& server;
  ServedModel& model;
  IncomingRequest request;
  std::shared_ptr<Responder> client;
  ErrorWriter write_error;

  void respond(std::string json) const { client->respond({.body = std::move(json)}); }

  // Agents send the names of their own makers' models.
  Json read_body_for_any_model() const { return parse_request_json(request.body); }

  Json read_body() const {
    Json body = read_body_for_any_model();
    const std::string name = Field(body)["model"].string().value_or("");
    if (!name.empty() && std::ranges::count(model.names(), name) == 0) {
      throw ApiError(404,
                     fmt::format("The model `{:.200}` does not exist. This server has `{}`", name,
                                 fmt::join(model.names(), "`, `")),
                     "model");
    }
    return body;
  }
};

void health(const Call& call) {
  if (!call.model.healthy()) throw ApiError(503, "The engine has failed. See the server's log, and restart it");
  call.client->respond({.content_type = "text/plain"});
}

void version(const Call& call) { call.respond(R"({"version":")" DUNLIN_VERSION R"("})"); }

void models(const Call& call) {
  static const std::time_t created = std::time(nullptr);
  std::vector<std::string> entries;
  for (const std::string& name : call.model.names()) {
    entries.push_back(fmt::format(R"({{"id":{},"object":"model","created":{},"owned_by":"dunlin","max_model_len":{}}})",
                                  json_quoted(name), created, call.model.limits().max_model_len));
  }
  call.respond(fmt::format(R"({{"object":"list","data":[{}]}})", fmt::join(entries, ",")));
}

void metrics(const Call& call) {
  call.client->respond({.body = call.model.metrics(), .content_type = "text/plain; version=0.0.4; charset=utf-8"});
}

void tokenize(const Call& call) {
  const std::vector<TokenId> tokens = read_tokenize_request(Field(call.read_body()), call.model);
  call.respond(fmt::format(R"({{"count":{},"max_model_len":{},"tokens":[{}]}})", tokens.size(),
                           call.model.limits().max_model_len, fmt::join(tokens, ",")));
}

void detokenize(const Call& call) {
  const Tokenizer& tokenizer = call.model.tokenizer_for("tokens");
  const int vocab_size = std::max(call.model.limits().vocab_size, tokenizer.vocab_size());
  const std::vector<TokenId> tokens = Field(call.read_body())["tokens"].required().token_ids(vocab_size);
  call.respond(fmt::format(R"({{"prompt":{}}})", json_quoted(tokenizer.decode(tokens, false))));
}

void start(const Call& call, const Generation& generation) {
  // Plain text is written on the event loop, which saves each token a change of thread.
  const auto run = generation.is_bulky ? &HttpServer::run_on_worker : &HttpServer::run_on_loop;
  try {
    const auto reply = call.model.start(generation.prompts, generation.options,
                                        {.schedule = std::bind_front(run, &call.server),
                                         .on_start = std::bind_front(&AnswerWriter::begin, generation.writer),
                                         .on_events = std::bind_front(&AnswerWriter::add, generation.writer),
                                         .arrival = call.request.received});
    call.client->on_disconnect([reply] { reply->cancel(); });
  } catch (const ContextOverflow& overflow) {
    if (!generation.writer->report_overflow(overflow)) throw;
  }
}

void generate(const Call& call, Generation generation) {
  if (!needs_grammar(generation.options.rules, generation.options.syntax)) return start(call, generation);
  call.server.run_apart([call, generation = std::move(generation)] {
    answering_errors(*call.client, call.write_error, [&] { start(call, generation); });
  });
}

void complete(const Call& call) {
  generate(call,
           openai_generation(read_completion_request(Field(call.read_body()), call.model), call.model, call.client));
}

void chat(const Call& call) {
  generate(call, openai_generation(read_chat_request(Field(call.read_body()), call.model), call.model, call.client));
}

void messages(const Call& call) {
  generate(call, read_messages_request(Field(call.read_body_for_any_model()), call.model, call.client));
}

void count_tokens(const Call& call) {
  call.respond(
      fmt::format(R"({{"input_tokens":{}}})", count_message_tokens(Field(call.read_body_for_any_model()), call.model)));
}

void responses(const Call& call) {
  generate(call, read_responses_request(Field(call.read_body_for_any_model()), call.model, call.client));
}

struct Route {
  std::string_view path;
  std::string_view method;  // empty for any
  void (*handle)(const Call&);
  bool needs_key = true;
  ErrorWriter write_error = openai_error;
};

// A POST runs on a worker, and the others on the event loop.
constexpr std::array kRoutes{
    Route{"/v1/chat/completions", "POST", chat},
    Route{"/v1/completions", "POST", complete},
    Route{"/v1/messages", "POST", messages, true, anthropic_error},
    Route{"/v1/messages/count_tokens", "POST", count_tokens, true, anthropic_error},
    Route{"/v1/responses", "POST", responses},
    Route{"/v1/models", "GET", models},
    Route{"/tokenize", "POST", tokenize},
    Route{"/detokenize", "POST", detokenize},
    Route{"/metrics", "GET", metrics},
    Route{"/version", "GET", version},
    Route{"/health", "GET", health, false},
    Route{"/ping", "", health, false},
};

const Route* find_route(std::string_view path) {
  const auto route = std::ranges::find(kRoutes, path, &Route::path);
  return route == kRoutes.end() ? nullptr : &*route;
}

// Keys are compared by digest, so that the time taken shows neither their bytes nor their length.
std::array<unsigned char, SHA256_DIGEST_LENGTH> digest_of(std::string_view key) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return digest;
}

}  // namespace

Api::Api(HttpServer& server, const std::vector<std::string>& api_keys) : server_(server) {
  for (const std::string& key : api_keys) key_digests_.push_back(digest_of(key));
  server_.start(
      {.request =
           [this](IncomingRequest request, const std::shared_ptr<Responder>& client) {
             const Route* route = find_route(request.path);
             answering_errors(*client, route ? route->write_error : openai_error,
                              [&] { dispatch(std::move(request), client); });
           },
       .bad_request = [](int status, const std::string& message) { return openai_error(ApiError(status, message)); }});
}

Api::~Api() { server_.stop(); }

void Api::serve(std::unique_ptr<ServedModel> model) {
  model_ = std::move(model);
  ready_ = true;
}

void Api::check_key(const IncomingRequest& request) const {
  if (key_digests_.empty()) return;
  constexpr std::string_view kScheme = "Bearer ";
  bool known = false;
  const auto try_key = [&](std::string_view given) {
    const auto digest = digest_of(given);
    for (const auto& key : key_digests_) known |= CRYPTO_memcmp(key.data(), digest.data(), digest.size()) == 0;
  };
  if (strncasecmp(request.authorization.c_str(), kScheme.data(), kScheme.size()) == 0) {
    try_key(std::string_view(request.authorization).substr(kScheme.size()));
  }
  if (!request.api_key.empty()) try_key(request.api_key);
  if (!known)
    throw ApiError(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`");
}

void Api::dispatch(IncomingRequest request, const std::shared_ptr<Responder>& client) {
  // The page needs neither a key nor the model: it asks for the one, and waits for the other.
  if (std::optional<HttpResponse> file = page_file(request.path)) {
    if (request.method != "GET") throw ApiError(405, request.path + " takes GET");
    return client->respond(std::move(*file));
  }
  const Route* route = find_route(request.path);
  if (!route || route->needs_key) check_key(request);
  if (!route) {
    throw ApiError(404, fmt::format("There is no route {:.200}. The routes are {}", request.path,
                                    fmt::join(kRoutes | std::views::transform(&Route::path), ", ")));
  }
  if (!route->method.empty() && route->method != request.method) {
    throw ApiError(405, fmt::format("{} takes {}", route->path, route->method));
  }
  if (!ready_) throw ApiError(503, "The model is still loading");

  Call call{server_, *model_, std::move(request), client, route->write_error};
  if (route->method != "POST") return route->handle(call);
  server_.run_on_worker([route, call = std::move(call)] {
    answering_errors(*call.client, call.write_error, [&] { route->handle(call); });
  });
}

}  // namespace dunlin
