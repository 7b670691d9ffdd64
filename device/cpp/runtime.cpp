// A 50 Hz control loop that takes its policy from the agent. Put your own in place of
// LinearPolicy, observe, act and hold. See docs/guides/cpp.md.

#include <cmath>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <vector>

#include "current_release.hpp"

namespace fs = std::filesystem;
using Vector = std::vector<double>;

constexpr std::size_t kObservations = 3, kActions = 2;
constexpr std::chrono::milliseconds kPeriod(20);

Vector read_numbers(const fs::path& path, std::size_t count) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot open " + path.string());
  Vector numbers(count);
  for (double& number : numbers) file >> number;
  if (std::string rest; !file || file >> rest) {
    throw std::runtime_error(path.filename().string() + " must hold " + std::to_string(count) +
                             " numbers with spaces or lines between them, in ASCII with no BOM");
  }
  return numbers;
}

// action = weights * observation + bias
class LinearPolicy {
 public:
  explicit LinearPolicy(const fs::path& folder)
      : weights_(read_numbers(folder / "weights.txt", kActions * kObservations)),
        bias_(read_numbers(folder / "bias.txt", kActions)) {}

  Vector operator()(const Vector& observation) const {
    Vector action(kActions);
    for (std::size_t row = 0; row < kActions; ++row) {
      action[row] = std::inner_product(observation.begin(), observation.end(),
                                       &weights_[row * kObservations], bias_[row]);
    }
    return action;
  }

 private:
  Vector weights_, bias_;
};

// The stand-in robot stands still, and prints what it is told whenever that changes.
void tell_robot(const std::string& order) {
  static std::string last;
  if (order == std::exchange(last, order)) return;
  std::puts(order.c_str());
  std::fflush(stdout);
}

Vector observe() { return {1, 2, 3}; }

void act(const Vector& action) {
  tell_robot("act " + std::to_string(action[0]) + " " + std::to_string(action[1]));
}

void hold() { tell_robot("hold"); }

void complain(const std::string& reason) { std::fprintf(stderr, "%s\n", reason.c_str()); }

volatile std::sig_atomic_t is_stopping = 0;

void drive(const fs::path& link) {
  for (int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { is_stopping = 1; });
  edge_pulse::Follower<LinearPolicy> follower(link, complain);
  while (!is_stopping) {
    const auto next_tick = std::chrono::steady_clock::now() + kPeriod;
    if (const auto policy = follower.policy()) {
      act((*policy)(observe()));
    } else {
      hold();
    }
    std::this_thread::sleep_until(next_tick);
  }
  hold();
}

void check(const fs::path& folder) {
  for (double value : LinearPolicy(folder)(observe())) {
    if (!std::isfinite(value)) throw std::runtime_error("the policy's action is not finite");
  }
}

int main(int argc, char** argv) try {
  if (argc == 2 && argv[1][0] != '-') {
    drive(argv[1]);
  } else if (argc == 3 && argv[1] == std::string("--check")) {
    check(argv[2]);
  } else {
    complain("usage: runtime LINK             drive, following the agent's current.accepted\n"
             "       runtime --check FOLDER   try a release, for the agent's --validate");
    return 2;
  }
} catch (const std::exception& error) {
  complain(error.what());
  return 1;
}
