// What a run tells the host, as JSON: a fault, who was left waiting, and the traffic.
#include <unistd.h>

#include <map>
#include <tuple>

#include "emulator/json.h"
#include "emulator/machine.h"

namespace emulator {

void note_fault(const Thread& thread, const std::string& what, uint64_t address) {
  machine->fault = object({{"what", quoted(what)},
                           {"launch", number(thread.launch->number)},
                           {"block", number(thread.block->index)},
                           {"thread", number(thread.index)},
                           {"code", number(thread.code ? thread.code - thread.launch->library : 0)},
                           {"address", number(address)}});
}

// Ends the run: the scheduler sees the fault and resumes nothing more.
void fault(const std::string& what, uint64_t address) {
  note_fault(*machine->current, what, address);
  Fiber::suspend();
  __builtin_unreachable();
}

void note_waits() {
  std::map<std::tuple<uint32_t, int, std::string, int>, uint64_t> counts;
  for (const Launch& launch : machine->launches)
    for (const Thread& thread : launch.all_threads)
      if (thread.asleep && !launch.is_host())
        ++counts[{launch.number, thread.peer, thread.file, thread.line}];
  for (const auto& [wait, threads] : counts) {
    const auto& [launch, peer, file, line] = wait;
    append(machine->waits, object({{"launch", number(launch)},
                                   {"peer", std::to_string(peer)},
                                   {"file", quoted(file)},
                                   {"line", number(line)},
                                   {"threads", number(threads)}}));
  }
}

void write_summary() {
  std::string traffic;
  for (int pair = 0; pair < MAX_RANKS * MAX_RANKS; ++pair) {
    const Traffic& sent = machine->traffic[pair];
    if (sent.bytes == 0) continue;
    append(traffic, "[" + number(pair / MAX_RANKS) + "," + number(pair % MAX_RANKS) + "," +
                        number(sent.bytes) + "," + number(sent.messages) + "," + number(sent.hops) +
                        "]");
  }
  const std::string summary = object({{"step", number(machine->step)},
                                      {"fault", machine->fault.empty() ? "null" : machine->fault},
                                      {"waits", "[" + machine->waits + "]"},
                                      {"traffic", "[" + traffic + "]"}});
  if (machine->events) fflush(machine->events);
  fflush(stdout);  // the kernel's printf
  dprintf(machine->job.summary_file, "%s", summary.c_str());
}

}  // namespace emulator
