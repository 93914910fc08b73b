// The machine's settings, which come from the environment, and the logs in its folder.
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "simulator.h"

std::recursive_mutex& lock() {
  static auto* value = new std::recursive_mutex;
  return *value;
}

long setting(const char* name) {
  const char* value = getenv((std::string("SIMULATED_GPU_") + name).c_str());
  return value ? atol(value) : 0;
}

std::string shared_folder() { return getenv("SIMULATED_GPU_FOLDER"); }

// One short write, so that the lines of several processes do not mix.
static void append(const char* log, const std::string& text) {
  std::ofstream(shared_folder() + "/" + log, std::ios::app)
      << std::to_string(getpid()) + " " + text + "\n";
}

void report_finding(const std::string& text) { append("findings", text); }

void report_event(const std::string& text) { append("events", text); }

EXPORT void simulator_report_finding(const char* text) { report_finding(text); }
