#pragma once

#include <curl/curl.h>

#include <array>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace dunlin {

using Seconds = std::chrono::duration<double>;

// One HTTP or HTTPS transfer, under the usual proxy and certificate variables.
class HttpRequest {
 public:
  // The token, unless empty, goes to this URL's host and port alone, also across redirects.
  HttpRequest(const std::string& url, const std::string& bearer_token);
  HttpRequest(const HttpRequest&) = delete;
  HttpRequest& operator=(const HttpRequest&) = delete;

  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(handle(), option, value);
  }
  void set_timeout(CURLoption option_in_ms, Seconds limit);
  void post_json(std::string json);

  // Takes the body of a 2xx reply as it arrives, in place of body(). Throwing an Error ends the transfer.
  void on_body(std::function<void(std::string_view)> receive) { receive_ = std::move(receive); }

  // Blocks until the transfer ends. Returns failure().
  std::string perform() { return failure(curl_easy_perform(handle())); }

  // Why the transfer that ended with `result` failed, fit to print. Empty if a whole 2xx reply came.
  std::string failure(CURLcode result) const;

  long status() const;                         // 0 before a reply
  std::string header(const char* name) const;  // of the last reply; empty if absent
  const std::string& body() const { return body_; }
  CURL* handle() const { return handle_.get(); }

 private:
  static size_t write(char* data, size_t size, size_t count, void* request);
  void add_header(const std::string& line);
  bool status_is_success() const { return status() / 100 == 2; }

  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl_slist_free_all};
  std::string upload_, body_, refusal_;
  std::function<void(std::string_view)> receive_;
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<CURL, void (*)(CURL*)> handle_{curl_easy_init(), curl_easy_cleanup};
};

// Percent-encodes one segment of a URL's path.
std::string url_segment(std::string_view text);

// The start of a peer's text as one line of printable ASCII.
std::string excerpt(std::string_view text);

// The value of the first of these variables that is set and not empty, or "".
std::string first_variable(std::initializer_list<const char*> names);

}  // namespace dunlin
