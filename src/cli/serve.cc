#include "cli/serve.h"

#include <semaphore.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "base/log.h"
#include "cli/load_model.h"
#include "server/api.h"

namespace dunlin {
namespace {

sem_t stop_requested;
std::atomic<bool> is_serving = false;

// A signal during the load, or a second one, ends the process at once.
void on_stop_signal(int signal) {
  if (!is_serving.exchange(false)) _exit(128 + signal);
  sem_post(&stop_requested);
}

// Each connection is an open file, and the usual soft limit is 1,024.
void raise_open_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::string example_call(const std::string& url, const ServedModel& model, bool needs_key) {
  std::string route = "/v1/completions";
  std::string_view input = model.tokenizer() ? R"("prompt": "Once upon a time")" : R"("prompt": [1, 2, 3])";
  if (model.can_chat()) {
    route = "/v1/chat/completions";
    input = R"("messages": [{"role": "user", "content": "Hello!"}])";
  }
  return fmt::format(R"(curl '{}{}' -H 'Content-Type: application/json' {}-d '{{{}, "max_tokens": {}}}'{})", url, route,
                     needs_key ? R"(-H "Authorization: Bearer $API_KEY" )" : "", input,
                     std::clamp(model.limits().max_model_len / 4, 1, 64),
                     needs_key ? "  # set API_KEY to your key" : "");
}

}  // namespace

void serve(const ServeOptions& options) {
  sem_init(&stop_requested, 0, 0);
  std::signal(SIGINT, on_stop_signal);
  std::signal(SIGTERM, on_stop_signal);
  std::signal(SIGPIPE, SIG_IGN);  // whoever reads the log may go away
  raise_open_file_limit();

  HttpServer server(options.host, options.port);
  Api api(server, options.api_keys);
  const bool is_ipv6 = options.host.find(':') != std::string::npos;
  const std::string url = fmt::format("http://{}:{}", is_ipv6 ? "[" + options.host + "]" : options.host, server.port());
  log::info("Listening on {}, and loading {}", url, options.engine.model);

  auto model = load_model(options.engine, options.served_names,
                          options.skip_tokenizer ? TextNeeds::kNone : TextNeeds::kTokenizer);
  const std::string example = example_call(url, *model, !options.api_keys.empty());
  const bool can_chat = model->can_chat();
  api.serve(std::move(model));
  is_serving = true;
  log::info("Ready at {}\n  {}{}", url, example, can_chat ? fmt::format("\n  or chat in a browser at {}/", url) : "");

  while (sem_wait(&stop_requested) != 0) continue;  // the signal itself interrupts the wait
  log::info("Stopping");
}

}  // namespace dunlin
