// Finds races between streams, with vector clocks.
//
// All work is done at once, in the order in which the host asks for it, so a missing wait would
// give the right result here. But each stream, each event and the host has a clock that says which
// operations it has waited for. Two operations race if they touch the same bytes, one of them
// writes, and the later one's stream has not waited for the earlier one. No timing is involved.
#include <deque>
#include <set>

#include "simulator.h"

namespace {

// An operation's use of one range of device memory.
struct Access {
  Range range;
  long number;  // of the operation, within its stream
  std::string name;
};

struct Stream {
  Clock clock;
  std::deque<Access> pending;  // oldest first: those that the host has not waited for
};

LASTING(streams, std::map<StreamId, Stream>)
LASTING(host_clock, Clock)
LASTING(reported, std::set<std::string>)

bool conflict(const Range& a, const Range& b) {
  bool overlap = a.start < b.start + b.nbytes && b.start < a.start + a.nbytes;
  return overlap && (a.is_written || b.is_written);
}

std::string describe(const Access& access) {
  return (access.range.is_written ? "a write by " : "a read by ") + access.name;
}

void check(const Access& access, Clock& waited_for) {
  for (auto& [id, other] : streams()) {
    for (auto earlier = other.pending.rbegin(); earlier != other.pending.rend(); ++earlier) {
      if (earlier->number <= waited_for[id]) break;
      if (!conflict(access.range, earlier->range)) continue;
      std::string race = "race: " + describe(access) + " does not wait for " + describe(*earlier);
      if (reported().insert(race).second) report_finding(race);
      break;
    }
  }
}

}  // namespace

// The default stream has three names. torch's other streams do not wait for it, nor it for them.
StreamId id_of(cudaStream_t stream) {
  return stream == cudaStreamLegacy || stream == cudaStreamPerThread ? 0 : StreamId(stream);
}

Clock& clock_of(StreamId stream) { return streams()[stream].clock; }

void merge(Clock& into, const Clock& other) {
  for (auto [stream, count] : other) into[stream] = std::max(into[stream], count);
}

void note_operation(StreamId id, const Range* ranges, int count, const std::string& name) {
  Stream& stream = streams()[id];
  merge(stream.clock, host_clock());  // what ended before the host asked comes first
  long number = ++stream.clock[id];
  for (int index = 0; index < count; index++) {
    if (ranges[index].nbytes == 0) continue;
    Access access{ranges[index], number, name};
    check(access, stream.clock);
    stream.pending.push_back(access);
  }
}

bool host_knows(const Clock& clock) {
  for (auto [stream, count] : clock) {
    if (host_clock()[stream] < count) return false;
  }
  return true;
}

void host_waits_for(Clock clock) {
  merge(host_clock(), clock);
  for (auto [id, count] : clock) {
    std::deque<Access>& pending = streams()[id].pending;
    while (!pending.empty() && pending.front().number <= count) pending.pop_front();
  }
  end_copies_known_to_host();
}

void host_waits_for_all() {
  Clock all;
  for (auto& [id, stream] : streams()) merge(all, stream.clock);
  host_waits_for(all);
}

EXPORT void simulator_note_kernel(cudaStream_t stream, const Range* ranges, int count,
                                  const char* name) {
  LOCKED();
  note_operation(id_of(stream), ranges, count, name);
}
