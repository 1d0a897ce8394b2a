// A libnvidia-ml.so.1 whose GPUs are files beside the library, so that tests and jobs can change them.
//
//   count, init_error        the number of GPUs; an NVML error code for nvmlInit
//   N/name, N/uuid           text
//   N/error                  an error code for every query; N/hang blocks them while it exists
//   N/used_mib               -1 for a GPU with no memory reading
//   N/utilization            in percent
//   N/processes              lines of "PID MIB"
//   N/limit_mw, N/clock_mhz  what was set; N/set_error refuses a change, and N/sticky ignores it
//   N/power                  lines of "UNIX_NS WATTS", after 50 W; N/no_counter and N/no_power hide a sensor
//   N/losses                 lines of "UNIX_NS MILLIJOULES" that the energy counter has lost
//   N/calls                  if it exists, it gets a line for each read of the counter, the power or the processes
//   N/throttle, N/nvlink     the reasons' bits; GPUs with the same number above 0 are linked
//   N/mig, N/ecc_errors      1 for MIG mode; the uncorrected errors so far
//   N/cpus                   the CPUs that are near it, as a bit mask
//   N/xid                    an Xid, which is delivered once and then removed
//
// As on real GPUs, the energy counter moves every 100 ms, and power is the mean over the last second. As was measured on
// an RTX 4090, each read of the counter costs it 10 ms of energy.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, UNKNOWN = 999 };
enum { LEAST_MW = 100000, MOST_MW = 400000, DEFAULT_MW = 350000, TOP_CLOCK = 1410, IDLE_WATTS = 50, NO_GPU = 0 };
static const long long SECOND = 1000000000, EPOCH = 1700000000LL * 1000000000;

// A handle is the GPU's index plus one.
typedef intptr_t Device;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned gpu, memory; } Utilization;

static void locate(char path[4096], Device gpu, const char *name) {
  Dl_info self;
  dladdr((void *)locate, &self);
  int directory = strrchr(self.dli_fname, '/') - self.dli_fname;
  if (gpu == NO_GPU) snprintf(path, 4096, "%.*s/%s", directory, self.dli_fname, name);
  else snprintf(path, 4096, "%.*s/%d/%s", directory, self.dli_fname, (int)gpu - 1, name);
}

static FILE *open_file(Device gpu, const char *name, const char *mode) {
  char path[4096];
  locate(path, gpu, name);
  return fopen(path, mode);
}

static long long number(Device gpu, const char *name, long long otherwise) {
  FILE *file = open_file(gpu, name, "re");
  long long value = otherwise;
  if (file && fscanf(file, "%lld", &value) != 1) value = otherwise;
  if (file) fclose(file);
  return value;
}

static int status(Device gpu) {
  while (number(gpu, "hang", 0)) usleep(10000);
  return number(gpu, "error", OK);
}

static int text(Device gpu, const char *name, char *out, unsigned size) {
  FILE *file = open_file(gpu, name, "re");
  int found = file && fgets(out, size, file);
  if (file) fclose(file);
  return found ? status(gpu) : UNKNOWN;
}

static int set(Device gpu, const char *name, long long value) {
  int refusal = status(gpu) ? status(gpu) : number(gpu, "set_error", OK);
  if (refusal || number(gpu, "sticky", 0)) return refusal;
  char staged[4096], path[4096];
  locate(staged, gpu, "staged");
  locate(path, gpu, name);
  FILE *file = fopen(staged, "we");
  if (!file) return UNKNOWN;
  fprintf(file, "%lld\n", value);
  fclose(file);
  return rename(staged, path) ? UNKNOWN : OK;
}

static long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * SECOND + time.tv_nsec;
}

static long double joules_until(Device gpu, long long end) {
  FILE *file = open_file(gpu, "power", "re");
  long long since = EPOCH, watts = IDLE_WATTS, at, next;
  long double joules = 0;
  for (; file && fscanf(file, "%lld %lld", &at, &next) == 2 && at < end; since = at, watts = next)
    joules += (long double)(at - since) * watts / SECOND;
  if (file) fclose(file);
  return joules + (long double)(end - since) * watts / SECOND;
}

static long long millijoules_lost_until(Device gpu, long long end) {
  FILE *file = open_file(gpu, "losses", "re");
  long long lost = 0, at, millijoules;
  while (file && fscanf(file, "%lld %lld", &at, &millijoules) == 2) lost += at < end ? millijoules : 0;
  if (file) fclose(file);
  return lost;
}

static void note_call(Device gpu, const char *what) {
  char path[4096];
  locate(path, gpu, "calls");
  int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file < 0) return;
  dprintf(file, "%s\n", what);
  close(file);
}

#define ANSWER(value) return *out = (value), status(gpu)

int nvmlInit_v2(void) { return number(NO_GPU, "init_error", OK); }
int nvmlInitWithFlags(unsigned flags) { return (void)flags, nvmlInit_v2(); }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "550.00.fake"), OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = number(NO_GPU, "count", 0), OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) { return *out = index + 1, OK; }
int nvmlDeviceGetName(Device gpu, char *out, unsigned size) { return text(gpu, "name", out, size); }
int nvmlDeviceGetUUID(Device gpu, char *out, unsigned size) { return text(gpu, "uuid", out, size); }
int nvmlDeviceGetUtilizationRates(Device gpu, Utilization *out) { ANSWER(((Utilization){number(gpu, "utilization", 37), 5})); }
int nvmlDeviceGetTemperature(Device gpu, int sensor, unsigned *out) { (void)sensor; ANSWER(61); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Device gpu, unsigned long long *out) { ANSWER(number(gpu, "throttle", 0)); }
int nvmlDeviceGetMaxClockInfo(Device gpu, int clock, unsigned *out) { (void)clock; ANSWER(TOP_CLOCK); }
int nvmlDeviceGetClockInfo(Device gpu, int clock, unsigned *out) { (void)clock; ANSWER(number(gpu, "clock_mhz", TOP_CLOCK)); }
int nvmlDeviceSetGpuLockedClocks(Device gpu, unsigned least, unsigned most) { return (void)least, set(gpu, "clock_mhz", most); }
int nvmlDeviceResetGpuLockedClocks(Device gpu) { return set(gpu, "clock_mhz", TOP_CLOCK); }
int nvmlDeviceGetPowerManagementLimit(Device gpu, unsigned *out) { ANSWER(number(gpu, "limit_mw", DEFAULT_MW)); }
int nvmlDeviceGetPowerManagementDefaultLimit(Device gpu, unsigned *out) { ANSWER(DEFAULT_MW); }
int nvmlDeviceGetEnforcedPowerLimit(Device gpu, unsigned *out) { return nvmlDeviceGetPowerManagementLimit(gpu, out); }

int nvmlDeviceGetPowerManagementLimitConstraints(Device gpu, unsigned *least, unsigned *out) {
  *least = LEAST_MW;
  ANSWER(MOST_MW);
}

int nvmlDeviceSetPowerManagementLimit(Device gpu, unsigned limit) {
  return limit < LEAST_MW || limit > MOST_MW ? INVALID_ARGUMENT : set(gpu, "limit_mw", limit);
}

int nvmlDeviceGetMemoryInfo_v2(Device gpu, Memory *out) {
  long long used = number(gpu, "used_mib", 4);
  if (used < 0) return NOT_SUPPORTED;
  ANSWER(((Memory){out->version, 81920ULL << 20, 900ULL << 20, (81020ULL - used) << 20, (unsigned long long)used << 20}));
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device gpu, unsigned *count, Process *out) {
  note_call(gpu, "processes");
  FILE *file = open_file(gpu, "processes", "re");
  unsigned room = *count, pid;
  unsigned long long mib;
  for (*count = 0; file && fscanf(file, "%u %llu", &pid, &mib) == 2; ++*count)
    if (*count < room) out[*count] = (Process){pid, mib << 20, UINT32_MAX, UINT32_MAX};
  if (file) fclose(file);
  return status(gpu) ? status(gpu) : *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetPowerUsage(Device gpu, unsigned *out) {
  if (number(gpu, "no_power", 0)) return NOT_SUPPORTED;
  note_call(gpu, "power");
  long long end = now();
  ANSWER((joules_until(gpu, end) - joules_until(gpu, end - SECOND)) * 1000 + 0.5);
}

int nvmlDeviceGetTotalEnergyConsumption(Device gpu, unsigned long long *out) {
  if (number(gpu, "no_counter", 0)) return NOT_SUPPORTED;
  note_call(gpu, "counter");
  long long at = now(), step = at / (SECOND / 10) * (SECOND / 10);
  FILE *losses = open_file(gpu, "losses", "ae");
  if (!losses) return UNKNOWN;
  fprintf(losses, "%lld %.0Lf\n", at, (joules_until(gpu, at) - joules_until(gpu, at - SECOND / 100)) * 1000);
  fclose(losses);
  ANSWER(joules_until(gpu, step) * 1000 - millijoules_lost_until(gpu, step));
}

int nvmlDeviceGetP2PStatus(Device gpu, Device other, int capability, int *out) {
  enum { NVLINK = 2, LINKED = 0, NOT_LINKED = 5 };
  long long group = number(gpu, "nvlink", 0);
  ANSWER(capability == NVLINK && group > 0 && group == number(other, "nvlink", 0) ? LINKED : NOT_LINKED);
}

// GPUs 0 and 1 share a PCIe switch, as do 2 and 3, and so on.
int nvmlDeviceGetTopologyCommonAncestor(Device gpu, Device other, int *out) {
  enum { ONE_SWITCH = 10, SYSTEM = 50 };
  ANSWER((gpu - 1) / 2 == (other - 1) / 2 ? ONE_SWITCH : SYSTEM);
}

int nvmlDeviceGetMigMode(Device gpu, unsigned *out, unsigned *pending) { ANSWER(*pending = number(gpu, "mig", 0)); }

int nvmlDeviceGetTotalEccErrors(Device gpu, int kind, int counter, unsigned long long *out) {
  enum { UNCORRECTED = 1, VOLATILE = 0, CORRECTED_OR_OLD = 77 };
  ANSWER(kind == UNCORRECTED && counter == VOLATILE ? number(gpu, "ecc_errors", 0) : CORRECTED_OR_OLD);
}

// An event set is the one GPU that was registered with it.
typedef struct { Device gpu; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;
enum { XID_EVENT = 8 };

int nvmlEventSetCreate(Device **out) { return (*out = calloc(1, sizeof(Device))) ? OK : UNKNOWN; }
int nvmlEventSetFree(Device *set) { return free(set), OK; }
int nvmlDeviceRegisterEvents(Device gpu, unsigned long long types, Device *out) { ANSWER(types & XID_EVENT ? gpu : NO_GPU); }

int nvmlEventSetWait_v2(Device *set, Event *out, unsigned timeout_ms) {
  char path[4096];
  locate(path, *set, "xid");
  for (unsigned waited = 0; waited < timeout_ms; waited += 100, usleep(100000)) {
    long long xid = number(*set, "xid", 0);
    if (xid && !unlink(path)) return *out = (Event){*set, XID_EVENT, xid, UINT32_MAX, UINT32_MAX}, OK;
  }
  return TIMEOUT;
}

int nvmlDeviceGetCpuAffinity(Device gpu, unsigned words, unsigned long *out) { (void)words; ANSWER(number(gpu, "cpus", 0)); }
