#include "io/http.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/files.h"

namespace dunlin {
namespace {

constexpr size_t kMaxBodyBytes = size_t{256} << 20;

bool is_printable(char c) { return c >= ' ' && c <= '~'; }

// libcurl's own bundle lies where it was installed, which a packaged program has left.
std::string default_certificates() {
  namespace fs = std::filesystem;
  const char* own = curl_version_info(CURLVERSION_NOW)->cainfo;
  std::error_code ignored;
  if (own == nullptr || fs::exists(own, ignored)) return "";
  const fs::path packaged = beside_program("../share/cacert.pem");
  for (const char* path :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", packaged.c_str()}) {
    if (fs::exists(path, ignored)) return path;
  }
  return "";
}

}  // namespace

HttpRequest::HttpRequest(const std::string& url, const std::string& bearer_token) {
  if (!handle_) fail("cannot start libcurl");
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_PROTOCOLS_STR, "http,https");
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_POSTREDIR, static_cast<long>(CURL_REDIR_POST_ALL));
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_QUICK_EXIT, 1L);  // or a timeout would still wait for a silent name server
  set(CURLOPT_USERAGENT, "dunlin/" DUNLIN_VERSION);
  set(CURLOPT_ERRORBUFFER, error_.data());
  set(CURLOPT_WRITEFUNCTION, &HttpRequest::write);
  set(CURLOPT_WRITEDATA, this);

  static const std::string default_bundle = default_certificates();
  std::string bundle = first_variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  if (bundle.empty()) bundle = default_bundle;
  if (!bundle.empty()) set(CURLOPT_CAINFO, bundle.c_str());
  const std::string folder = first_variable({"SSL_CERT_DIR"});
  if (!folder.empty()) set(CURLOPT_CAPATH, folder.c_str());

  if (!std::ranges::all_of(bearer_token, is_printable)) fail("the access token must be one line of printable ASCII");
  if (!bearer_token.empty()) add_header("Authorization: Bearer " + bearer_token);
}

void HttpRequest::set_timeout(CURLoption option_in_ms, Seconds limit) {
  set(option_in_ms, std::max(1L, static_cast<long>(limit.count() * 1000)));
}

void HttpRequest::post_json(std::string json) {
  upload_ = std::move(json);
  set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(upload_.size()));
  set(CURLOPT_POSTFIELDS, upload_.data());
  add_header("Content-Type: application/json");
  add_header("Expect:");  // spares large bodies a round trip
}

void HttpRequest::add_header(const std::string& line) {
  headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  set(CURLOPT_HTTPHEADER, headers_.get());
}

size_t HttpRequest::write(char* data, size_t size, size_t count, void* request) {
  auto& self = *static_cast<HttpRequest*>(request);
  const std::string_view bytes(data, size * count);
  try {
    if (self.receive_ && self.status_is_success()) {
      self.receive_(bytes);
    } else {
      if (self.body_.size() + bytes.size() > kMaxBodyBytes) fail("the reply is over {} MiB", kMaxBodyBytes >> 20);
      self.body_ += bytes;
    }
    return bytes.size();
  } catch (const std::exception& error) {
    self.refusal_ = error.what();
    return CURL_WRITEFUNC_ERROR;
  }
}

std::string HttpRequest::failure(CURLcode result) const {
  if (!refusal_.empty()) return refusal_;
  if (result != CURLE_OK) return excerpt(error_[0] != '\0' ? error_.data() : curl_easy_strerror(result));
  if (status_is_success()) return "";
  return fmt::format("HTTP {}{}{}", status(), body_.empty() ? "" : ": ", excerpt(body_));
}

long HttpRequest::status() const {
  long code = 0;
  curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &code);
  return code;
}

std::string HttpRequest::header(const char* name) const {
  curl_header* found = nullptr;
  return curl_easy_header(handle(), name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

std::string url_segment(std::string_view text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, std::string(text).c_str(), static_cast<int>(text.size())), curl_free);
  return escaped.get();
}

std::string excerpt(std::string_view text) {
  constexpr size_t kMaxLength = 300;
  std::string line(text.substr(0, kMaxLength));
  std::ranges::replace_if(line, std::not_fn(is_printable), ' ');
  return text.size() > kMaxLength ? line + "..." : line;
}

std::string first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

}  // namespace dunlin
