#include "server/page.h"

#include <algorithm>
#include <array>

namespace dunlin {
namespace {

struct File {
  std::string_view path;
  std::string_view text;
};

constexpr std::array kFiles{
#include "page_files.inc"
};

// The page reaches only this server, and the browser refuses to turn any string into markup or script.
constexpr std::string_view kFields =
    "Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'\r\n"
    "X-Content-Type-Options: nosniff\r\n"
    "Cache-Control: no-cache\r\n";

std::string content_type(std::string_view path) {
  if (path.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (path.ends_with(".css")) return "text/css; charset=utf-8";
  return path.ends_with(".svg") ? "image/svg+xml" : "text/html; charset=utf-8";
}

}  // namespace

std::optional<HttpResponse> page_file(std::string_view path) {
  const auto file = std::ranges::find(kFiles, path, &File::path);
  if (file == kFiles.end()) return std::nullopt;
  return HttpResponse{
      .body = std::string(file->text), .content_type = content_type(path), .fields = std::string(kFields)};
}

}  // namespace dunlin
