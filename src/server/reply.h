#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/metrics.h"
#include "server/reply_text.h"

// The one stream of events that a request gives. Each protocol, and the terminal, translates from it.
namespace dunlin {

// The next piece of one choice. Joined, a choice's events are its whole reply.
struct ReplyEvent {
  int choice = 0;                  // those of the first prompt come first
  std::vector<ReplyDelta> deltas;  // a completion has only content
  std::vector<ScoredToken> tokens;
  int reasoning_tokens = 0;                // of these
  std::vector<ScoredToken> prompt_tokens;  // as in Update
  std::optional<FinishReason> finish;
  std::optional<std::string> stop_string;
  std::optional<TokenId> stop_token;  // unless it is one of the model's own
  std::string error;                  // with FinishReason::kError, which ends every choice
};

// Where a reply goes. Calls of `on_events` never overlap, and none follows the last, or a cancellation once it is seen.
struct ReplyListener {
  std::function<void(std::function<void()>)> schedule;  // runs a task soon, on a thread that is not the caller's
  std::function<void()> on_start;                       // if set, comes first, once every choice is submitted
  std::function<void(std::span<ReplyEvent> events, bool last)> on_events;
  std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
};

// Turns the engine's updates into events, away from the engine's thread.
class Reply : public std::enable_shared_from_this<Reply> {
 public:
  struct Decoding {
    std::optional<Detokenizer> detokenizer;  // as each choice starts; none gives no text
    ReplySyntax syntax;
    bool parallel_calls = true;
    std::vector<TokenId> eos_tokens;
    bool show_stop_token = false;
  };

  Reply(Generator& engine, Metrics& metrics, Decoding decoding, ReplyListener listener);

  // One request for each choice. Call it once.
  void submit(std::vector<Request> requests);

  // Safe from any thread, once submit() has returned.
  void cancel();

 private:
  using Clock = std::chrono::steady_clock;

  struct Choice {
    RequestId id = 0;
    size_t prompt_size = 0;
    std::optional<ReplyText> text;
    std::optional<Clock::time_point> last_update;
    bool ended = false;
  };

  struct Delivery {
    int choice;
    Update update;
    Clock::time_point time;
  };

  void wake(std::unique_lock<std::mutex> lock);
  void drain();
  void yield();
  ReplyEvent decode(Delivery& delivery);
  void measure(const ReplyEvent& event, Clock::time_point time);
  void abandon();

  Generator& engine_;
  Metrics& metrics_;
  const Decoding decoding_;
  const ReplyListener listener_;

  // These belong to whoever set `busy_`, but for the ids, which never change.
  std::vector<Choice> choices_;
  size_t open_choices_ = 0;

  std::mutex mutex_;
  std::vector<Delivery> inbox_;
  bool cancelled_ = false;
  bool busy_ = true;  // until submit() returns
};

}  // namespace dunlin
