#include "cli/chat.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <iostream>
#include <mutex>

#include "base/error.h"
#include "base/log.h"
#include "cli/load_model.h"
#include "cli/terminal.h"
#include "server/whole_reply.h"

namespace dunlin {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kInterruptPoll = std::chrono::milliseconds(50);
constexpr int kReplyRoom = 1024;  // tokens kept free by forgetting old turns

std::atomic<bool> interrupted = false;

// Without SA_RESTART, so that Ctrl-C also ends the wait for a line.
void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = true; };
  sigaction(SIGINT, &action, nullptr);
}

void note(std::string_view text) { std::cerr << '[' << without_controls(text) << "]\n"; }

// Tasks from any thread, for the one that owns the terminal.
class TaskQueue {
 public:
  void push(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    arrived_.notify_one();
  }

  void run_next(Clock::duration patience) {
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_for(lock, patience, [&] { return !tasks_.empty(); })) return;
    const auto task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }

  void run_all() {
    while (!is_empty()) run_next({});
  }

 private:
  bool is_empty() {
    const std::lock_guard lock(mutex_);
    return tasks_.empty();
  }

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::function<void()>> tasks_;
};

// One reply, printed as it comes.
struct Transcript {
  Clock::time_point start = Clock::now();
  Clock::time_point first_token;
  Clock::time_point last_token;
  size_t tokens = 0;
  WholeReply text;
  bool in_reasoning = false;
  std::optional<FinishReason> finish;
  std::string error;

  void add(const ReplyEvent& event) {
    last_token = Clock::now();
    if (tokens == 0) first_token = last_token;
    tokens += event.tokens.size();
    finish = event.finish;
    error = event.error;
    for (const ReplyDelta& delta : event.deltas) show(delta);
  }

  // Reasoning goes to stderr, so that a pipe gets only the answer.
  void show(const ReplyDelta& delta) {
    text.add(delta);
    set_reasoning(delta.kind == ReplyDelta::Kind::kReasoning);
    if (in_reasoning) std::cerr << faint(without_controls(delta.text));
    if (delta.kind == ReplyDelta::Kind::kContent) std::cout << without_controls(delta.text) << std::flush;
    if (delta.kind == ReplyDelta::Kind::kCallEnd) {
      note(fmt::format("the model called {} with {}, but this chat has no tools", text.calls().back().name,
                       text.calls().back().arguments));
    }
  }

  void set_reasoning(bool now) {
    if (std::exchange(in_reasoning, now) != now) std::cerr << (now ? "[thinking]\n" : "\n[done thinking]\n");
  }

  std::string summary() const {
    using Seconds = std::chrono::duration<double>;
    std::string line = fmt::format("{} token{}", tokens, tokens == 1 ? "" : "s");
    if (tokens > 1) line += fmt::format(", {:.1f} tokens/s", (tokens - 1) / Seconds(last_token - first_token).count());
    if (tokens > 0) line += fmt::format(", first after {:.2f} s", Seconds(first_token - start).count());
    return line;
  }
};

class Chat {
 public:
  explicit Chat(const ChatOptions& options)
      : model_(load_model(options.engine, {}, TextNeeds::kChatTemplate)), reply_options_(model_->default_options()) {
    if (options.temperature) reply_options_.sampling.temperature = *options.temperature;
    if (options.max_tokens) reply_options_.default_max_tokens = *options.max_tokens;
    if (!options.system_prompt.empty()) opening_.push_back({.role = Role::kSystem, .texts = {options.system_prompt}});
  }

  bool healthy() const { return model_->healthy(); }

  void forget() { history_.clear(); }

  // Throws an Error, and leaves the conversation as it was, if there is no answer.
  void take_turn(const std::string& line) {
    const Message question{.role = Role::kUser, .texts = {line}};
    const auto [prompt, forgotten] = fit_context(question);
    const Transcript reply = generate(prompt);
    if (reply.finish == FinishReason::kError) throw Error(reply.error);

    std::string summary = reply.summary();
    if (!reply.finish) summary += "; stopped";
    if (reply.finish == FinishReason::kLength) {
      summary += std::cmp_equal(reply.tokens, reply_options_.default_max_tokens) ? "; cut at --max-tokens"
                                                                                 : "; cut, as the context is full";
    }
    if (forgotten > 0) summary += fmt::format("; forgot the oldest {} messages to fit the context", forgotten);
    note(summary);
    history_.erase(history_.begin(), history_.begin() + forgotten);
    history_.push_back(question);
    history_.push_back({.role = Role::kAssistant, .texts = {reply.text.content()}});
    if (!reply.text.reasoning().empty()) history_.back().reasoning = reply.text.reasoning();
  }

 private:
  // The prompt, and how many of the oldest messages it leaves out.
  std::pair<std::vector<TokenId>, ptrdiff_t> fit_context(const Message& question) {
    const int context = model_->limits().max_model_len;
    const int room = std::min({kReplyRoom, context / 4, reply_options_.default_max_tokens});
    for (ptrdiff_t forgotten = 0;; forgotten += 2) {
      Conversation conversation{.messages = opening_};
      conversation.messages.insert(conversation.messages.end(), history_.begin() + forgotten, history_.end());
      conversation.messages.push_back(question);
      auto prompt = model_->prepare_chat(std::move(conversation), reply_options_);
      if (std::ssize(prompt) + room <= context || forgotten == std::ssize(history_))
        return {std::move(prompt), forgotten};
    }
  }

  Transcript generate(const std::vector<TokenId>& prompt) {
    Transcript transcript;
    interrupted = false;
    const auto reply = model_->start(
        {prompt}, reply_options_,
        {.schedule = std::bind_front(&TaskQueue::push, &tasks_), .on_events = [&](std::span<ReplyEvent> events, bool) {
           for (const ReplyEvent& event : events) transcript.add(event);
         }});
    while (!transcript.finish && !interrupted) tasks_.run_next(kInterruptPoll);
    reply->cancel();
    tasks_.run_all();
    transcript.set_reasoning(false);
    std::cout << '\n' << std::flush;
    return transcript;
  }

  TaskQueue tasks_;  // outlives the engine, which pushes to it
  std::unique_ptr<ServedModel> model_;
  ReplyOptions reply_options_;
  std::vector<Message> opening_;
  std::vector<Message> history_;
};

}  // namespace

bool chat(const ChatOptions& options) {
  Chat conversation(options);
  LineReader input;
  if (input.is_interactive()) {
    catch_interrupts();
    note("Ctrl-C stops a reply, /new starts afresh, and Ctrl-D or /exit leaves");
  }
  bool answered_all = true;
  while (const auto line = input.read()) {
    if (line == "/exit") break;
    try {
      if (line == "/new") {
        conversation.forget();
      } else if (!line->empty()) {
        conversation.take_turn(*line);
      }
    } catch (const Error& error) {
      if (!conversation.healthy()) throw;
      log::error("{}", without_controls(error.what()));
      answered_all = false;
    }
  }
  return answered_all || input.is_interactive();
}

}  // namespace dunlin
