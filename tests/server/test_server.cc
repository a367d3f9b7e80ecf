#include "server/test_server.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>

#include "base/error.h"

namespace dunlin {

constexpr int kPatienceSeconds = 120;

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(kPatienceSeconds);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

ParrotEngine::ParrotEngine()
    : thread_([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) std::this_thread::sleep_for(std::chrono::microseconds(step() ? 20 : 500));
      }) {}

RequestId ParrotEngine::submit(Request request, UpdateSink sink) {
  const std::lock_guard lock(mutex_);
  submitted_.push_back(request);
  running_[submitted_.size()] = {std::move(request), std::move(sink)};
  return submitted_.size();
}

void ParrotEngine::cancel(RequestId id) {
  const std::lock_guard lock(mutex_);
  running_.erase(id);
}

EngineStats ParrotEngine::stats() const {
  const std::lock_guard lock(mutex_);
  return {.running = static_cast<int>(running_.size())};
}

std::vector<Request> ParrotEngine::submitted() const {
  const std::lock_guard lock(mutex_);
  return submitted_;
}

Update ParrotEngine::advance(Sequence& sequence) const {
  const Request& request = sequence.request;
  if (request.prompt.front() == kFail && sequence.generated > 0)
    return {.finish = FinishReason::kError, .error = "no luck"};
  Update update;
  while (!update.finish && std::ssize(update.tokens) < tokens_per_step) {
    const TokenId token = request.prompt[sequence.generated++ % request.prompt.size()];
    update.tokens.push_back({.token = token});
    if (sequence.generated == request.max_tokens) update.finish = FinishReason::kLength;
    if (std::ranges::count(request.sampling.stop_tokens, token) > 0) update.finish = FinishReason::kStop;
  }
  return update;
}

// Updates go out after the lock, so that one can follow a cancellation, as with the real engine.
bool ParrotEngine::step() {
  std::vector<std::pair<UpdateSink, Update>> deliveries;
  {
    const std::lock_guard lock(mutex_);
    for (auto entry = running_.begin(); entry != running_.end();) {
      Sequence& sequence = entry->second;
      const bool stalls = sequence.request.prompt.front() == kStall;
      const bool ends = !stalls && deliveries.emplace_back(sequence.sink, advance(sequence)).second.finish;
      entry = ends ? running_.erase(entry) : std::next(entry);
    }
  }
  for (auto& [sink, update] : deliveries) sink(std::move(update));
  return !deliveries.empty();
}

std::vector<std::string> Answer::events() const {
  std::vector<std::string> found;
  for (size_t start = 0; start < body.size();) {
    const size_t end = body.find("\n\n", start);
    if (end == std::string::npos || body.compare(start, 6, "data: ") != 0) fail("not an event: {}", body.substr(start));
    found.push_back(body.substr(start + 6, end - start - 6));
    start = end + 2;
  }
  return found;
}

TestClient::TestClient(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
  const timeval patience{.tv_sec = kPatienceSeconds};
  setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) fail("cannot connect");
}

TestClient::~TestClient() { close(socket_); }

void TestClient::send(std::string_view bytes) const {
  if (::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes)) fail("cannot send");
}

bool TestClient::receive() {
  std::array<char, 16384> buffer{};
  const ssize_t size = recv(socket_, buffer.data(), buffer.size(), 0);
  if (size < 0 && errno != ECONNRESET) fail("the server is silent");
  if (size > 0) received_.append(buffer.data(), size);
  return size > 0;
}

std::string TestClient::read(size_t size) {
  while (received_.size() < size) {
    if (!receive()) fail("the server hung up");
  }
  std::string bytes = received_.substr(0, size);
  received_.erase(0, size);
  return bytes;
}

std::string TestClient::read_through(std::string_view delimiter) {
  while (received_.find(delimiter) == std::string::npos) {
    if (!receive()) fail("the server hung up");
  }
  return read(received_.find(delimiter) + delimiter.size());
}

std::string TestClient::read_to_end() {
  while (receive()) continue;
  return read(received_.size());
}

Answer TestClient::read_answer() {
  Answer answer{.head = read_through("\r\n\r\n")};
  answer.status = std::stoi(answer.head.substr(answer.head.find(' ')));
  constexpr std::string_view kLength = "Content-Length: ";
  if (const size_t field = answer.head.find(kLength); field != std::string::npos) {
    answer.body = read(std::stoul(answer.head.substr(field + kLength.size())));
    return answer;
  }
  for (size_t size = 1; size > 0; read(2)) {
    size = std::stoul(read_through("\r\n"), nullptr, 16);
    answer.body += read(size);
  }
  return answer;
}

Answer TestClient::get(std::string_view path, std::string_view fields) {
  send(fmt::format("GET {} HTTP/1.1\r\n{}\r\n", path, fields));
  return read_answer();
}

Answer TestClient::post(std::string_view path, const Json& body) {
  send(post_request(path, body.dump()));
  return read_answer();
}

std::string post_request(std::string_view path, std::string_view body) {
  return fmt::format("POST {} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{}", path, body.size(), body);
}

TestServer::TestServer(HttpLimits limits, const std::vector<std::string>& api_keys)
    : http("127.0.0.1", 0, limits), api(http, api_keys) {}

void TestServer::load(ModelCard card) {
  auto parrot = std::make_unique<ParrotEngine>();
  engine = parrot.get();
  api.serve(std::make_unique<ServedModel>(std::move(card), std::move(parrot)));
}

bool TestServer::comes_to_run(int sequences) const {
  return eventually([&] { return engine->stats().running == sequences; });
}

ModelCard TestServer::byte_model() {
  return {.names = {"parrot"}, .tokenizer = Tokenizer::bytes(), .chat_template = ChatTemplate::builtin()};
}

}  // namespace dunlin
