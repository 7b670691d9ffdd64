// Does what the agent can do in the middle of a load, and prints what the header makes of it.

#include <atomic>
#include <fstream>
#include <iostream>

#include "current_release.hpp"

namespace fs = std::filesystem;

std::function<void()> meanwhile = [] {};

// It takes a missing second file for an empty one, so only the header can notice a deletion.
struct Pair {
  std::string first, second;

  explicit Pair(const fs::path& folder) {
    if (!(std::ifstream(folder / "first") >> first)) throw std::runtime_error("no first file");
    meanwhile();
    std::ifstream(folder / "second") >> second;
  }
};

void publish() {
  static int version = 0;
  const std::string name = std::to_string(++version);
  fs::create_directory(name);
  for (const char* file : {"first", "second"}) std::ofstream(fs::path(name) / file) << name;
  fs::create_symlink(name, "next");
  fs::rename("next", "current");
}

void once(std::function<void()> action) {
  meanwhile = [action]() mutable {
    if (action) std::exchange(action, nullptr)();
  };
}

void show(const char* title, const char* link = "current") try {
  std::cout << title << ": ";
  const auto pair = edge_pulse::load_release<Pair>(link).policy;
  std::cout << (pair ? pair->first + " " + pair->second : "none") << "\n";
} catch (const std::exception& error) {
  std::cout << error.what() << "\n";
}

template <class Condition>
void wait_until(Condition condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

int main() {
  show("no link");
  publish();
  show("last slash", "current/");
  once([] { publish(), fs::remove_all("1"); });
  show("pruned");
  once([] { publish(), throw std::runtime_error("cut short"); });
  show("pruned and thrown");
  once([] { fs::remove("current"); });
  show("withdrawn");
  publish();
  meanwhile = publish;
  show("restless");
  show("not a link", "2");

  std::atomic<bool> is_failing = false, has_complained = false;
  meanwhile = [&] {
    if (is_failing) throw std::runtime_error("out of memory");
  };
  edge_pulse::Follower<Pair> follower("current", [&](auto&) { has_complained = true; });
  wait_until([&] { return follower.policy(); });
  is_failing = true;
  publish();
  wait_until([&] { return has_complained.load(); });
  std::cout << "failed: " << follower.policy()->first << "\n";
  is_failing = false;
  wait_until([&] { return follower.policy()->first == "13"; });
}
