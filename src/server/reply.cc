#include "server/reply.h"

#include <algorithm>
#include <utility>

namespace dunlin {

Reply::Reply(Generator& engine, Metrics& metrics, Decoding decoding, ReplyListener listener)
    : engine_(engine), metrics_(metrics), decoding_(std::move(decoding)), listener_(std::move(listener)) {}

void Reply::submit(std::vector<Request> requests) {
  try {
    for (Request& request : requests) {
      Choice choice{.prompt_size = request.prompt.size()};
      if (decoding_.detokenizer)
        choice.text.emplace(*decoding_.detokenizer, decoding_.syntax, decoding_.parallel_calls);
      const int index = static_cast<int>(choices_.size());
      choice.id = engine_.submit(std::move(request), [self = shared_from_this(), index](Update update) {
        std::unique_lock lock(self->mutex_);
        self->inbox_.push_back({index, std::move(update), Clock::now()});
        self->wake(std::move(lock));
      });
      choices_.push_back(std::move(choice));
      ++open_choices_;
    }
    if (listener_.on_start) listener_.on_start();
  } catch (...) {
    abandon();
    throw;
  }
  yield();
}

void Reply::cancel() {
  for (const Choice& choice : choices_) engine_.cancel(choice.id);  // at once, however long the next drain takes
  std::unique_lock lock(mutex_);
  cancelled_ = true;
  wake(std::move(lock));
}

void Reply::wake(std::unique_lock<std::mutex> lock) {
  if (std::exchange(busy_, true)) return;
  lock.unlock();
  listener_.schedule([self = shared_from_this()] { self->drain(); });
}

void Reply::yield() {
  std::unique_lock lock(mutex_);
  busy_ = false;
  if (open_choices_ > 0 && (cancelled_ || !inbox_.empty())) wake(std::move(lock));
}

void Reply::drain() {
  std::unique_lock lock(mutex_);
  std::vector<Delivery> deliveries = std::exchange(inbox_, {});
  const bool cancelled = cancelled_;
  lock.unlock();

  if (cancelled) abandon();
  std::vector<ReplyEvent> events;
  for (Delivery& delivery : deliveries) {
    const Update& update = delivery.update;
    const bool is_empty = update.tokens.empty() && update.prompt_tokens.empty() && !update.finish;
    Choice& choice = choices_[delivery.choice];
    if (choice.ended || is_empty) continue;
    const ReplyEvent& event = events.emplace_back(decode(delivery));
    measure(event, delivery.time);
    if (!event.finish) continue;
    choice.ended = true;
    --open_choices_;
    if (!update.finish) engine_.cancel(choice.id);  // the engine knows nothing of the text
    if (event.finish == FinishReason::kError) abandon();
  }
  if (!events.empty()) listener_.on_events(events, open_choices_ == 0);
  yield();
}

ReplyEvent Reply::decode(Delivery& delivery) {
  Update& update = delivery.update;
  ReplyEvent event{.choice = delivery.choice,
                   .tokens = std::move(update.tokens),
                   .prompt_tokens = std::move(update.prompt_tokens),
                   .finish = update.finish,
                   .error = std::move(update.error)};
  size_t shown = event.tokens.size();
  if (event.finish == FinishReason::kStop && shown > 0) {
    const TokenId last = event.tokens.back().token;
    if (std::ranges::count(decoding_.eos_tokens, last) == 0) event.stop_token = last;
    if (!decoding_.show_stop_token) --shown;
  }

  auto& text = choices_[delivery.choice].text;
  if (!text || event.finish == FinishReason::kError) return event;
  for (size_t i = 0; i < shown && !text->has_ended(); ++i) {
    event.reasoning_tokens += text->push(event.tokens[i].token, event.deltas);
    if (text->has_ended()) event.tokens.resize(i + 1);
  }
  if (event.finish || text->has_ended()) text->finish(event.deltas);
  if (text->has_ended()) {
    event.finish = FinishReason::kStop;
    event.stop_string = text->stop_string();
    event.stop_token.reset();
  }
  return event;
}

void Reply::measure(const ReplyEvent& event, Clock::time_point time) {
  const auto seconds_since = [time](Clock::time_point start) {
    return std::chrono::duration<double>(time - start).count();
  };
  if (event.finish) metrics_.count_end(event.finish, seconds_since(listener_.arrival));
  if (event.finish == FinishReason::kError) return;
  Choice& choice = choices_[event.choice];
  if (const auto previous = std::exchange(choice.last_update, time)) {
    metrics_.count_pause(seconds_since(*previous));
  } else {
    metrics_.count_first_token(choice.prompt_size, seconds_since(listener_.arrival));
  }
  metrics_.count_generated(event.tokens.size());
}

void Reply::abandon() {
  for (Choice& choice : choices_) {
    if (std::exchange(choice.ended, true)) continue;
    engine_.cancel(choice.id);
    metrics_.count_end(std::nullopt, 0);
  }
  open_choices_ = 0;
}

}  // namespace dunlin
