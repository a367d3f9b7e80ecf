#include "checkpoint/hub_download.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <set>
#include <span>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/hub_api.h"
#include "io/progress.h"

namespace dunlin {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using File = std::unique_ptr<FILE, int (*)(FILE*)>;

constexpr size_t kParallelFiles = 4;
constexpr int kTriesWhileHubIsBusy = 3;

[[noreturn]] void fail_on_file(const char* action, const fs::path& path) {
  throw fs::filesystem_error(action, path, {errno, std::generic_category()});
}

File open_to_append(const fs::path& path) {
  File file(std::fopen(path.c_str(), "a+be"), std::fclose);
  if (!file) fail_on_file("cannot open", path);
  return file;
}

int64_t size_or_zero(const fs::path& path) { return fs::exists(path) ? static_cast<int64_t>(fs::file_size(path)) : 0; }

// A blob on its way into the cache, hashed as it grows. It starts with what an earlier run left.
class PartialBlob {
 public:
  PartialBlob(fs::path path, const HubFile& expected)
      : path_(std::move(path)), expected_(expected), file_(open_to_append(path_)) {
    start_hash();
    std::vector<char> buffer(size_t{1} << 20);
    while (const size_t count = std::fread(buffer.data(), 1, buffer.size(), file_.get())) hash({buffer.data(), count});
  }

  int64_t size() const { return size_; }

  void append(std::string_view bytes) {
    if (size_ + std::ssize(bytes) > expected_.size) fail("it is longer than the {} bytes listed", expected_.size);
    if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) fail_on_file("cannot write", path_);
    hash(bytes);
  }

  void clear() {
    if (std::fflush(file_.get()) != 0 || ftruncate(fileno(file_.get()), 0) != 0) fail_on_file("cannot write", path_);
    start_hash();
  }

  // Ends the hash: only clear() or move_to() may follow.
  bool has_expected_hash() {
    std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
    unsigned length = 0;
    EVP_DigestFinal_ex(hash_.get(), digest.data(), &length);
    return fmt::format("{:02x}", fmt::join(std::span(digest).first(length), "")) == expected_.etag();
  }

  void move_to(const fs::path& blob) {
    if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0) fail_on_file("cannot write", path_);
    fs::rename(path_, blob);
  }

 private:
  void start_hash() {
    const bool in_git = expected_.lfs_sha256.empty();
    EVP_DigestInit_ex(hash_.get(), in_git ? EVP_sha1() : EVP_sha256(), nullptr);
    if (in_git) hash(fmt::format("blob {}", expected_.size) + '\0');
    size_ = 0;
  }

  void hash(std::string_view bytes) {
    EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size());
    size_ += std::ssize(bytes);
  }

  fs::path path_;
  const HubFile& expected_;
  File file_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  int64_t size_ = 0;
};

// Ends a transfer that has stalled, or whose download has failed elsewhere.
struct Watchdog {
  const std::atomic<bool>& abandoned;
  Seconds stall_timeout;
  Clock::time_point last_data = Clock::now();

  bool stalled() const { return Clock::now() - last_data > stall_timeout; }

  static int check(void* watchdog, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    const auto& self = *static_cast<Watchdog*>(watchdog);
    return static_cast<int>(self.abandoned || self.stalled());
  }
};

struct Download {
  const HubSettings& settings;
  const HubCache& cache;
  const std::string& id;
  const std::string& commit;
  Progress& progress;
  std::atomic<bool> abandoned = false;

  void add_to_snapshot(const std::string& name, const HubFile& file) {
    const File lock = wait_for_lock(name, file);
    if (!fs::exists(cache.blob(file))) {
      PartialBlob blob(cache.partial_blob(file), file);
      // What an earlier run left may be damaged, so a resumed file gets a second chance.
      for (bool resumed = blob.size() > 0;; resumed = false) {
        fill(name, file, blob);
        if (blob.has_expected_hash()) break;
        restart(blob);
        if (!resumed) fail("it does not have the listed hash {}. Try again, or check HF_ENDPOINT", file.etag());
      }
      blob.move_to(cache.blob(file));
    }
    cache.link(commit, name, file);
  }

  // huggingface_hub takes the same lock.
  File wait_for_lock(const std::string& name, const HubFile& file) const {
    File lock = open_to_append(cache.lock(file));
    for (bool said = false; flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0; said = true) {
      if (errno != EWOULDBLOCK) fail_on_file("cannot lock", cache.lock(file));
      if (abandoned) fail("abandoned");
      if (!said) log::info("Waiting for another download of {}", name);
      std::this_thread::sleep_for(100ms);
    }
    return lock;
  }

  void restart(PartialBlob& blob) {
    progress.advance(-blob.size());
    blob.clear();
  }

  // Reconnects for as long as each connection gets further.
  void fill(const std::string& name, const HubFile& file, PartialBlob& blob) {
    const std::string url = fmt::format("{}/{}/resolve/{}/{}", settings.endpoint, id, commit, url_segment(name));
    int tries = 0;
    while (blob.size() < file.size) {
      const int64_t had = blob.size();
      HttpRequest request(url, settings.token);
      const std::string failure = receive(request, blob);
      if (blob.size() == file.size) return;
      if (abandoned) fail("abandoned");
      if (blob.size() > had) continue;
      const bool busy = request.status() == 429 || request.status() >= 500;
      if (!busy || ++tries == kTriesWhileHubIsBusy) {
        throw Error(explain_hub_failure(settings, request, failure.empty() ? "the file ends early" : failure));
      }
      std::this_thread::sleep_for(tries * 500ms);
    }
  }

  std::string receive(HttpRequest& request, PartialBlob& blob) {
    Watchdog watchdog{abandoned, settings.stall_timeout};
    request.set(CURLOPT_NOPROGRESS, 0L);
    request.set(CURLOPT_XFERINFOFUNCTION, &Watchdog::check);
    request.set(CURLOPT_XFERINFODATA, &watchdog);
    request.set(CURLOPT_BUFFERSIZE, 1L << 19);
    request.set_timeout(CURLOPT_CONNECTTIMEOUT_MS, settings.answer_timeout);
    if (blob.size() > 0) request.set(CURLOPT_RANGE, fmt::format("{}-", blob.size()).c_str());

    bool started = false;
    std::exception_ptr local_error;
    request.on_body([&](std::string_view bytes) {
      try {
        if (!std::exchange(started, true) && request.status() != 206) restart(blob);
        blob.append(bytes);
      } catch (const std::exception&) {
        local_error = std::current_exception();  // a full disk is no fault of the network
        throw;
      }
      progress.advance(std::ssize(bytes));
      watchdog.last_data = Clock::now();
    });
    std::string failure = request.perform();
    if (local_error) std::rethrow_exception(local_error);
    if (failure.empty() || !watchdog.stalled()) return failure;
    return fmt::format("nothing came for {} s (HF_HUB_DOWNLOAD_TIMEOUT)", settings.stall_timeout.count());
  }
};

}  // namespace

void download_hub_files(const HubSettings& settings, const HubCache& cache, const std::string& id,
                        const std::string& commit, const HubListing& files) {
  int64_t total = 0;
  int64_t present = 0;
  std::set<std::string> counted;
  for (const auto& [name, file] : files) {
    if (!file.is_verifiable()) {
      fail("the hub gives no hash for {}. If the model is gated, get access on its page and set HF_TOKEN", name);
    }
    if (fs::exists(cache.blob(file)) || !counted.insert(file.etag()).second) continue;
    total += file.size;
    present += std::min(file.size, size_or_zero(cache.partial_blob(file)));
  }
  const auto needed = static_cast<uint64_t>(total - present);
  if (const uint64_t available = fs::space(cache.folder()).available; needed > available) {
    fail("it needs {}, but {} has {} free. Make room, or set HF_HOME to a folder on a larger disk",
         log::readable_bytes(needed), cache.folder().string(), log::readable_bytes(available));
  }
  if (total > 0) {
    log::info("Downloading {} of {} to {}{}", log::readable_bytes(total), id, cache.folder().string(),
              present > 0 ? ", resuming after " + log::readable_bytes(present) : "");
  }

  Progress progress("Downloading", Progress::Unit::kBytes, present, total, settings.show_progress);
  Download download{settings, cache, id, commit, progress};
  const std::vector<std::pair<std::string, HubFile>> queue(files.begin(), files.end());
  std::atomic<size_t> next = 0;
  std::exception_ptr first_error;
  const auto work = [&] {
    for (size_t i = next++; i < queue.size() && !download.abandoned; i = next++) {
      const auto& [name, file] = queue[i];
      try {
        download.add_to_snapshot(name, file);
      } catch (const Error& error) {
        if (!download.abandoned.exchange(true))
          first_error = std::make_exception_ptr(Error(name + ": " + error.what()));
      } catch (const std::exception&) {
        if (!download.abandoned.exchange(true)) first_error = std::current_exception();
      }
    }
  };
  std::vector<std::jthread> workers(std::min(kParallelFiles, queue.size()));
  for (std::jthread& worker : workers) worker = std::jthread(work);
  workers.clear();
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace dunlin
