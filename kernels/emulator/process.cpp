// The host's way in: run a job in this process, or in a child that may crash or be killed.
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

#include <algorithm>
#include <cstring>

#include "emulator/machine.h"

namespace emulator {
namespace {

void on_signal(int number) {
  if (!machine || !machine->current) _exit(1);
  note_fault(*machine->current,
             number == SIGALRM
                 ? "is still running, and was stopped; is there a loop that never ends?"
                 : std::string("crashed: ") + strsignal(number));
  write_summary();
  _exit(0);
}

void catch_signals() {
  static char stack[1 << 16];
  stack_t alternate = {};
  alternate.ss_sp = stack;
  alternate.ss_size = sizeof stack;
  sigaltstack(&alternate, nullptr);
  struct sigaction action = {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_ONSTACK | SA_RESETHAND;
  for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT, SIGALRM})
    sigaction(number, &action, nullptr);
  signal(SIGINT, SIG_DFL);
  const rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
#ifdef __linux__
  prctl(PR_SET_PDEATHSIG, SIGKILL);
#endif
}

// Writes or reads every tensor of the job, each once and in one order.
template <class Transfer>
bool transfer_tensors(const wb_job& job, Transfer transfer) {
  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  for (uint64_t i = 0; i < job.launch_count; ++i)
    for (uint32_t t = 0; t < job.launches[i].tensor_count; ++t)
      ranges.push_back({job.launches[i].tensors[t].begin, job.launches[i].tensors[t].end});
  std::sort(ranges.begin(), ranges.end());
  uint64_t position = 0, address = 0;
  for (const auto& [begin, end] : ranges) {
    for (address = std::max(address, begin); address < end;) {
      const ssize_t moved =
          transfer(job.tensor_file, reinterpret_cast<char*>(address), end - address, position);
      if (moved <= 0) return false;
      address += moved;
      position += moved;
    }
  }
  return true;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

WB_EXPORT void wb_run(const wb_job* job) {
  const auto owned = std::make_unique<Machine>(*job);
  machine = owned.get();
  if (job->event_file >= 0) machine->events = fdopen(dup(job->event_file), "wb");
  run_to_end();
  write_summary();
  if (machine->events) fclose(machine->events);
  machine = nullptr;
}

// Symmetric memory is shared with the child. Tensors are not, and come back through a file.
WB_EXPORT int wb_run_in_child(const wb_job* job) {
  fflush(stdout);
  const pid_t child = fork();
  if (child != 0) return child;
  catch_signals();
  wb_run(job);
  _exit(transfer_tensors(*job, pwrite) ? 0 : 1);
}

// Leaves alone what the child left alone: a weight may be mapped read-only.
WB_EXPORT void wb_fetch_tensors(const wb_job* job) {
  std::vector<char> piece(1 << 16);
  transfer_tensors(*job, [&](int file, char* to, size_t bytes, off_t position) {
    const ssize_t got = pread(file, piece.data(), std::min(bytes, piece.size()), position);
    if (got > 0 && std::memcmp(to, piece.data(), got) != 0) std::memcpy(to, piece.data(), got);
    return got;
  });
}
