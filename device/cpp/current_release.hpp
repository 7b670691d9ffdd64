// Follows the link that `edge-pulse agent` keeps. It needs C++17 and nothing else.
// See docs/guides/cpp.md.
#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

namespace edge_pulse {

namespace fs = std::filesystem;

// The folder that `link` names now, or an empty path if there is no release.
inline fs::path release_folder(const fs::path& link) {
  std::error_code error;
  const fs::path name = link.has_filename() ? link : link.parent_path();  // without a last slash
  // One read of the link: fs::canonical could see it name a folder that is gone a moment later.
  const fs::path target = fs::read_symlink(name, error);
  if (error == std::errc::no_such_file_or_directory) return {};
  if (error) throw fs::filesystem_error("cannot read the agent's link", name, error);
  return name.parent_path() / target;
}

template <class Policy>
struct Release {
  fs::path folder;
  std::shared_ptr<Policy> policy;  // null if there is no release
};

// Calls `Policy(folder)`, which must read all that it needs, and throw if it cannot.
//
// The agent never changes a folder, and deletes one only after the link has left it for good. So if
// the link is the same after a load, the load saw one whole release. Otherwise it starts again.
template <class Policy>
Release<Policy> load_release(const fs::path& link) {
  for (int attempt = 0; attempt < 8; ++attempt) {
    const fs::path folder = release_folder(link);
    if (folder.empty()) return {};
    try {
      auto policy = std::make_shared<Policy>(folder);
      if (release_folder(link) == folder) return {folder, std::move(policy)};
    } catch (...) {
      if (release_folder(link) == folder) throw;
    }
  }
  throw std::runtime_error(link.string() + " changed during each of 8 loads; publish less often");
}

// Loads each release on a thread of its own, which looks at the link every 50 ms.
// After a failed load it keeps the old policy, calls `on_error`, and tries again in 1 s.
template <class Policy>
class Follower {
 public:
  Follower(const fs::path& link, std::function<void(const std::string&)> on_error)
      : link_(fs::absolute(link)), on_error_(std::move(on_error)), thread_([this] { follow(); }) {}

  ~Follower() {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      is_stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  // Call it once per tick. It never waits for a load. Null means that the robot must be held.
  std::shared_ptr<Policy> policy() const {
    std::lock_guard<std::mutex> lock(mutex_);
    return current_.policy;
  }

 private:
  void follow() {
    for (;;) {
      auto pause = std::chrono::milliseconds(50);
      try {
        if (release_folder(link_) != current_.folder) {
          Release<Policy> next = load_release<Policy>(link_);
          retired_ = current_.policy;
          std::lock_guard<std::mutex> lock(mutex_);
          current_ = std::move(next);
        }
      } catch (const std::exception& error) {
        on_error_(error.what());
        pause = std::chrono::seconds(1);
      }
      if (retired_.use_count() == 1) retired_.reset();
      std::unique_lock<std::mutex> lock(mutex_);
      if (wake_.wait_for(lock, pause, [this] { return is_stopping_; })) return;
    }
  }

  const fs::path link_;
  const std::function<void(const std::string&)> on_error_;
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  bool is_stopping_ = false;
  Release<Policy> current_;
  std::shared_ptr<Policy> retired_;  // so that the control thread is not the one to free it
  std::thread thread_;               // last, since it uses the others
};

}  // namespace edge_pulse
