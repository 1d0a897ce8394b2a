// A libnvidia-ml.so.1 whose GPUs are files beside the library, so that tests and jobs can change them.
//
//   count, init_error        the number of GPUs; an NVML error code for nvmlInit
//   init_ms, abort           how long nvmlInit takes, as it does without persistence mode; 1 makes it abort
//   inits                    if it exists, it gets a line for each nvmlInit
//   N/name, N/uuid           text
//   N/minor, N/bus           of /dev/nvidiaM, which needn't be its index; its PCI bus
//   N/device                 each process that has the GPU open holds a shared lock on it
//   N/open_error             an error code for opening it
//   N/error                  an error code for every query; N/hang blocks them while it exists, and N/abort aborts
//   N/total_mib              with N/reserved_mib, which is the driver's
//   N/used_mib               -1 for a GPU with no memory reading
//   N/utilization            in percent
//   N/processes              lines of "PID MIB", with -1 for unknown; N/graphics and N/mps are the other two lists
//   N/held/PID               the MiB of a compute process, which count as used too, until that process has ended
//   N/limit_mw, N/clock_mhz  what was set; N/set_error refuses a change, and N/sticky ignores it
//   N/least_mw, N/most_mw    the range of limits
//   N/top_mhz, N/clocks      the highest clock, and how many there are down to 120 MHz; N/capped_mhz holds it down
//   N/power                  lines of "UNIX_NS WATTS", after 50 W; N/no_counter and N/no_power hide a sensor
//   N/losses                 lines of "UNIX_NS MILLIJOULES" that the energy counter has lost
//   N/calls                  if it exists, it gets a line for each read of the counter, the power or a list
//   N/throttle, N/nvlink     the reasons' bits; GPUs with the same number above 0 are linked
//   N/mig, N/ecc_errors      1 for MIG mode; the uncorrected errors so far
//   N/compute_mode           2 is PROHIBITED, and 3 is EXCLUSIVE_PROCESS
//   N/fabric                 behind an NVSwitch: 2 until Fabric Manager has joined it, and then 3
//   N/numa_node              where its memory is a NUMA node
//   N/cpus                   the CPUs that are near it, as a bit mask
//   N/xid                    an Xid, which is delivered once and then removed; with N/xid_of, as that GPU's
//   N/recovery               the action that the driver advises; 0 is none
//
// As on real GPUs, the energy counter moves every 100 ms, and power is the mean over the last second. As was measured on
// an RTX 4090, each read of the counter costs it 10 ms of energy.
//
// DRIVER chooses the functions: 470 lacks the newer ones, 535 has that release's wide process records, and 700 lacks
// those that NVIDIA has announced to remove.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#ifdef WITH_NVIDIAS_HEADER
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#else
#include "types.h"
#endif

#define OK NVML_SUCCESS
#define NOT_SUPPORTED NVML_ERROR_NOT_SUPPORTED
#define UNKNOWN NVML_ERROR_UNKNOWN
enum { DEFAULT_MW = 350000, LEAST_CLOCK = 120, IDLE_WATTS = 50, MOST_GPUS = 64 };
static const long long SECOND = 1000000000, EPOCH = 1700000000LL * 1000000000;

// A handle is the GPU's index plus one.
typedef nvmlDevice_t Device;
typedef nvmlReturn_t Result;
#define NO_GPU NULL
static Device handle_of(long long index) { return (Device)(intptr_t)(index + 1); }
static int index_of(Device gpu) { return (intptr_t)gpu - 1; }

static void locate(char path[4096], Device gpu, const char *name) {
  Dl_info self;
  dladdr((void *)locate, &self);
  int directory = strrchr(self.dli_fname, '/') - self.dli_fname;
  if (gpu == NO_GPU) snprintf(path, 4096, "%.*s/%s", directory, self.dli_fname, name);
  else snprintf(path, 4096, "%.*s/%d/%s", directory, self.dli_fname, index_of(gpu), name);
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

static Result status(Device gpu) {
  if (number(gpu, "abort", 0)) abort();
  while (number(gpu, "hang", 0)) usleep(10000);
  return number(gpu, "error", OK);
}

static Result text(Device gpu, const char *name, char *out, unsigned size) {
  FILE *file = open_file(gpu, name, "re");
  int found = file && fgets(out, size, file);
  if (file) fclose(file);
  return found ? status(gpu) : UNKNOWN;
}

static Result set(Device gpu, const char *name, long long value) {
  Result refusal = status(gpu) ? status(gpu) : (Result)number(gpu, "set_error", OK);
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

// The file grows with each read of the counter, so the lines that are past are summed only once.
static long long millijoules_lost_until(Device gpu, long long end) {
  static struct { long bytes; long long millijoules; } summed[MOST_GPUS];
  int index = index_of(gpu), are_all_past = 1;
  long long lost = summed[index].millijoules, at, millijoules;
  FILE *file = open_file(gpu, "losses", "re");
  if (file) fseek(file, summed[index].bytes, SEEK_SET);
  while (file && fscanf(file, "%lld %lld", &at, &millijoules) == 2) {
    lost += at < end ? millijoules : 0;
    are_all_past &= at < end;
    if (are_all_past) summed[index].bytes = ftell(file), summed[index].millijoules = lost;
  }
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

static void list_process(nvmlProcessInfo_v2_t *out, unsigned room, unsigned *count, unsigned pid, long long mib) {
  unsigned long long bytes = mib < 0 ? -1ULL : (unsigned long long)mib << 20;
  if (*count < room) out[*count] = (nvmlProcessInfo_v2_t){pid, bytes, UINT32_MAX, UINT32_MAX};
  ++*count;
}

// Gives their memory. The driver frees that as a process ends, before its parent has waited for it.
static long long list_held(Device gpu, nvmlProcessInfo_v2_t *out, unsigned room, unsigned *count) {
  char path[4096], name[300], program[8];
  long long sum = 0;
  locate(path, gpu, "held");
  DIR *held = opendir(path);
  for (struct dirent *entry; held && (entry = readdir(held));) {
    snprintf(name, sizeof name, "/proc/%s/exe", entry->d_name);
    if (atoi(entry->d_name) == 0 || readlink(name, program, sizeof program) < 0) continue;
    snprintf(name, sizeof name, "held/%s", entry->d_name);
    long long mib = number(gpu, name, 0);
    list_process(out, room, count, atoi(entry->d_name), mib);
    sum += mib;
  }
  if (held) closedir(held);
  return sum;
}

static Result list(Device gpu, const char *name, unsigned *count, nvmlProcessInfo_v2_t *out) {
  note_call(gpu, name);
  FILE *file = open_file(gpu, name, "re");
  unsigned room = *count, pid;
  long long mib;
  for (*count = 0; file && fscanf(file, "%u %lld", &pid, &mib) == 2;) list_process(out, room, count, pid, mib);
  if (file) fclose(file);
  if (!strcmp(name, "processes")) list_held(gpu, out, room, count);
  return status(gpu) ? status(gpu) : *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : OK;
}

static long long used_mib(Device gpu) {
  unsigned count = 0;
  long long used = number(gpu, "used_mib", 4);
  return used < 0 ? used : used + list_held(gpu, NULL, 0, &count);
}

static unsigned top_clock(Device gpu) { return number(gpu, "top_mhz", 1410); }

#define ANSWER(value) return *out = (value), status(gpu)

Result nvmlInit_v2(void) {
  char path[4096];
  locate(path, NO_GPU, "inits");
  int inits = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (inits >= 0) dprintf(inits, "\n"), close(inits);
  if (number(NO_GPU, "abort", 0)) abort();
  // The GPUs stay initialised for as long as any process has them so.
  locate(path, NO_GPU, "count");
  int initialised = open(path, O_RDONLY | O_CLOEXEC);
  if (!flock(initialised, LOCK_EX | LOCK_NB)) usleep(number(NO_GPU, "init_ms", 0) * 1000);
  flock(initialised, LOCK_SH);
  return number(NO_GPU, "init_error", OK);
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) {
  static int is_open[MOST_GPUS];
  char path[4096];
  if (index >= number(NO_GPU, "count", 0)) return NVML_ERROR_INVALID_ARGUMENT;
  if (!is_open[index]++) {
    locate(path, handle_of(index), "device");
    flock(open(path, O_RDONLY | O_CREAT | O_CLOEXEC, 0666), LOCK_SH);
  }
  return *out = handle_of(index), number(*out, "open_error", OK);
}

Result nvmlInitWithFlags(unsigned flags) { return (void)flags, nvmlInit_v2(); }
Result nvmlShutdown(void) { return OK; }
Result nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "%d.00.fake", DRIVER), OK; }
Result nvmlDeviceGetCount_v2(unsigned *out) { return *out = number(NO_GPU, "count", 0), OK; }
Result nvmlDeviceGetName(Device gpu, char *out, unsigned size) { return text(gpu, "name", out, size); }
Result nvmlDeviceGetUUID(Device gpu, char *out, unsigned size) { return text(gpu, "uuid", out, size); }
Result nvmlDeviceGetMinorNumber(Device gpu, unsigned *out) { ANSWER(number(gpu, "minor", index_of(gpu))); }
Result nvmlDeviceGetComputeMode(Device gpu, nvmlComputeMode_t *out) { ANSWER(number(gpu, "compute_mode", 0)); }
Result nvmlDeviceGetCudaComputeCapability(Device gpu, int *out, int *minor) { *minor = 0; ANSWER(9); }
Result nvmlDeviceGetMaxClockInfo(Device gpu, nvmlClockType_t clock, unsigned *out) { (void)clock; ANSWER(top_clock(gpu)); }
Result nvmlDeviceSetGpuLockedClocks(Device gpu, unsigned least, unsigned most) { return (void)least, set(gpu, "clock_mhz", most); }
Result nvmlDeviceResetGpuLockedClocks(Device gpu) { return set(gpu, "clock_mhz", top_clock(gpu)); }
Result nvmlDeviceGetPowerManagementLimit(Device gpu, unsigned *out) { ANSWER(number(gpu, "limit_mw", DEFAULT_MW)); }
Result nvmlDeviceGetPowerManagementDefaultLimit(Device gpu, unsigned *out) { ANSWER(DEFAULT_MW); }
Result nvmlDeviceGetEnforcedPowerLimit(Device gpu, unsigned *out) { return nvmlDeviceGetPowerManagementLimit(gpu, out); }
Result nvmlDeviceGetSupportedMemoryClocks(Device gpu, unsigned *count, unsigned *out) { *count = 1; ANSWER(1593); }
Result nvmlDeviceGetMigMode(Device gpu, unsigned *out, unsigned *pending) { ANSWER(*pending = number(gpu, "mig", 0)); }
Result nvmlDeviceGetCpuAffinity(Device gpu, unsigned words, unsigned long *out) { (void)words; ANSWER(number(gpu, "cpus", 0)); }
Result nvmlDeviceGetComputeRunningProcesses_v2(Device gpu, unsigned *count, nvmlProcessInfo_v2_t *out) { return list(gpu, "processes", count, out); }
Result nvmlDeviceGetGraphicsRunningProcesses_v2(Device gpu, unsigned *count, nvmlProcessInfo_v2_t *out) { return list(gpu, "graphics", count, out); }
Result nvmlDeviceGetMPSComputeRunningProcesses_v2(Device gpu, unsigned *count, nvmlProcessInfo_v2_t *out) { return list(gpu, "mps", count, out); }

Result nvmlDeviceGetPciInfo_v3(Device gpu, nvmlPciInfo_t *out) {
  ANSWER(((nvmlPciInfo_t){.domain = 0xbe, .bus = number(gpu, "bus", index_of(gpu))}));
}

Result nvmlDeviceGetUtilizationRates(Device gpu, nvmlUtilization_t *out) {
  ANSWER(((nvmlUtilization_t){.gpu = number(gpu, "utilization", 37), .memory = 5}));
}

Result nvmlDeviceGetClockInfo(Device gpu, nvmlClockType_t clock, unsigned *out) {
  (void)clock;
  ANSWER(number(gpu, "capped_mhz", number(gpu, "clock_mhz", top_clock(gpu))));
}

// The highest comes first, so a list that is cut short lacks the least.
Result nvmlDeviceGetSupportedGraphicsClocks(Device gpu, unsigned memory, unsigned *count, unsigned *out) {
  (void)memory;
  unsigned room = *count, top = top_clock(gpu);
  *count = number(gpu, "clocks", 87);
  for (unsigned n = 0; n < *count && n < room; n++) out[n] = top - (top - LEAST_CLOCK) * n / (*count - 1);
  return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : status(gpu);
}

Result nvmlDeviceGetPowerManagementLimitConstraints(Device gpu, unsigned *least, unsigned *out) {
  *least = number(gpu, "least_mw", 100000);
  ANSWER(number(gpu, "most_mw", 400000));
}

Result nvmlDeviceSetPowerManagementLimit(Device gpu, unsigned limit) {
  unsigned least, most;
  nvmlDeviceGetPowerManagementLimitConstraints(gpu, &least, &most);
  return limit < least || limit > most ? NVML_ERROR_INVALID_ARGUMENT : set(gpu, "limit_mw", limit);
}

Result nvmlDeviceGetMemoryInfo(Device gpu, nvmlMemory_t *out) {
  long long total = number(gpu, "total_mib", 81920), used = used_mib(gpu);
  if (used < 0) return NOT_SUPPORTED;
  if (DRIVER >= 510) used += number(gpu, "reserved_mib", 900);
  ANSWER(((nvmlMemory_t){.total = total << 20, .free = (total - used) << 20, .used = used << 20}));
}

Result nvmlDeviceGetPowerUsage(Device gpu, unsigned *out) {
  if (number(gpu, "no_power", 0)) return NOT_SUPPORTED;
  note_call(gpu, "power");
  long long end = now();
  ANSWER((joules_until(gpu, end) - joules_until(gpu, end - SECOND)) * 1000 + 0.5);
}

Result nvmlDeviceGetTotalEnergyConsumption(Device gpu, unsigned long long *out) {
  if (number(gpu, "no_counter", 0)) return NOT_SUPPORTED;
  note_call(gpu, "counter");
  long long at = now(), step = at / (SECOND / 10) * (SECOND / 10);
  FILE *losses = open_file(gpu, "losses", "ae");
  if (!losses) return UNKNOWN;
  fprintf(losses, "%lld %.0Lf\n", at, (joules_until(gpu, at) - joules_until(gpu, at - SECOND / 100)) * 1000);
  fclose(losses);
  ANSWER(joules_until(gpu, step) * 1000 - millijoules_lost_until(gpu, step));
}

Result nvmlDeviceGetP2PStatus(Device gpu, Device other, nvmlGpuP2PCapsIndex_t capability, nvmlGpuP2PStatus_t *out) {
  long long group = number(gpu, "nvlink", 0);
  int is_linked = capability == NVML_P2P_CAPS_INDEX_NVLINK && group > 0 && group == number(other, "nvlink", 0);
  ANSWER(is_linked ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED);
}

// GPUs 0 and 1 share a PCIe switch, as do 2 and 3, and so on.
Result nvmlDeviceGetTopologyCommonAncestor(Device gpu, Device other, nvmlGpuTopologyLevel_t *out) {
  ANSWER(index_of(gpu) / 2 == index_of(other) / 2 ? NVML_TOPOLOGY_SINGLE : NVML_TOPOLOGY_SYSTEM);
}

Result nvmlDeviceGetTotalEccErrors(Device gpu, nvmlMemoryErrorType_t kind, nvmlEccCounterType_t counter, unsigned long long *out) {
  enum { CORRECTED_OR_OLD = 77 };
  int is_new = kind == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && counter == NVML_VOLATILE_ECC;
  ANSWER(is_new ? number(gpu, "ecc_errors", 0) : CORRECTED_OR_OLD);
}

Result nvmlDeviceGetFieldValues(Device gpu, int count, nvmlFieldValue_t *fields) {
  for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
    field->nvmlReturn = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION ? OK : NOT_SUPPORTED;
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
    field->value.uiVal = number(gpu, "recovery", 0);
  }
  return status(gpu);
}

// An event set is the one GPU that was registered with it.
Result nvmlEventSetCreate(nvmlEventSet_t *out) { return (*out = calloc(1, sizeof(Device))) ? OK : UNKNOWN; }
Result nvmlEventSetFree(nvmlEventSet_t set) { return free(set), OK; }

Result nvmlDeviceRegisterEvents(Device gpu, unsigned long long types, nvmlEventSet_t set) {
  return *(Device *)set = types & nvmlEventTypeXidCriticalError ? gpu : NO_GPU, status(gpu);
}

Result nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned timeout_ms) {
  char path[4096];
  Device gpu = *(Device *)set;
  locate(path, gpu, "xid");
  for (unsigned waited = 0; waited < timeout_ms; waited += 100, usleep(100000)) {
    long long xid = number(gpu, "xid", 0);
    Device of = handle_of(number(gpu, "xid_of", index_of(gpu)));
    if (xid && !unlink(path)) return *out = (nvmlEventData_t){of, nvmlEventTypeXidCriticalError, xid, UINT32_MAX, UINT32_MAX}, OK;
  }
  return NVML_ERROR_TIMEOUT;
}

#if DRIVER >= 510
Result nvmlDeviceGetMemoryInfo_v2(Device gpu, nvmlMemory_v2_t *out) {
  long long total = number(gpu, "total_mib", 81920), reserved = number(gpu, "reserved_mib", 900), used = used_mib(gpu);
  if (out->version != NVML_STRUCT_VERSION(Memory, 2)) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  if (used < 0) return NOT_SUPPORTED;
  ANSWER(((nvmlMemory_v2_t){out->version, total << 20, reserved << 20, (total - reserved - used) << 20, used << 20}));
}

Result nvmlDeviceGetComputeRunningProcesses_v3(Device gpu, unsigned *count, nvmlProcessInfo_t *out) {
  nvmlProcessInfo_v2_t narrow[64];
  unsigned room = *count, width = DRIVER == 535 ? 32 : sizeof *out;
  *count = 64;
  Result result = list(gpu, "processes", count, narrow);
  for (unsigned n = 0; *count <= room && n < *count; n++) memcpy((char *)out + n * width, &narrow[n], sizeof *out);
  return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : result;
}
#endif

#if DRIVER >= 535 && DRIVER < 700
Result nvmlDeviceGetGpuFabricInfo(Device gpu, nvmlGpuFabricInfo_t *out) {
  ANSWER(((nvmlGpuFabricInfo_t){.state = number(gpu, "fabric", 0)}));
}
#endif

#if DRIVER >= 550
Result nvmlDeviceGetGpuFabricInfoV(Device gpu, nvmlGpuFabricInfoV_t *fabric) {
  if (fabric->version != NVML_STRUCT_VERSION(GpuFabricInfo, 2)) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  return fabric->status = OK, fabric->state = number(gpu, "fabric", 0), status(gpu);
}

Result nvmlDeviceGetNumaNodeId(Device gpu, unsigned *out) {
  if (number(gpu, "numa_node", -1) < 0) return NOT_SUPPORTED;
  ANSWER(number(gpu, "numa_node", 0));
}
#endif

#if DRIVER < 700
Result nvmlDeviceGetTemperature(Device gpu, nvmlTemperatureSensors_t sensor, unsigned *out) { (void)sensor; ANSWER(61); }
Result nvmlDeviceGetCurrentClocksThrottleReasons(Device gpu, unsigned long long *out) { ANSWER(number(gpu, "throttle", 0)); }
#else
Result nvmlDeviceGetTemperatureV(Device gpu, nvmlTemperature_t *out) { return out->temperature = 61, status(gpu); }
Result nvmlDeviceGetCurrentClocksEventReasons(Device gpu, unsigned long long *out) { ANSWER(number(gpu, "throttle", 0)); }
#endif
