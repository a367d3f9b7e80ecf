#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "server/http.h"
#include "server/served_model.h"

namespace dunlin {

// Checks a request's key and hands it to its route. Answers from construction to destruction, with 503 until there is
// a model.
class Api {
 public:
  // With no keys, anyone may call. `server` must outlive this.
  Api(HttpServer& server, const std::vector<std::string>& api_keys);
  ~Api();

  // Call it once.
  void serve(std::unique_ptr<ServedModel> model);

 private:
  void dispatch(IncomingRequest request, const std::shared_ptr<Responder>& client);
  void check_key(const IncomingRequest& request) const;

  HttpServer& server_;
  std::vector<std::array<unsigned char, 32>> key_digests_;
  std::unique_ptr<ServedModel> model_;
  std::atomic<bool> ready_ = false;
};

}  // namespace dunlin
