// The types of NVML that the fake uses. With BERTH_NVML_INCLUDE set, NVIDIA's own header takes the place of this one.
typedef struct nvmlDevice_st *nvmlDevice_t;
typedef struct nvmlEventSet_st *nvmlEventSet_t;
typedef unsigned nvmlReturn_t, nvmlClockType_t, nvmlComputeMode_t, nvmlEccCounterType_t, nvmlGpuP2PCapsIndex_t,
    nvmlGpuP2PStatus_t, nvmlGpuTopologyLevel_t, nvmlMemoryErrorType_t, nvmlTemperatureSensors_t;
typedef struct { unsigned long long total, free, used; } nvmlMemory_t;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } nvmlMemory_v2_t;
typedef struct { unsigned pid; unsigned long long usedGpuMemory; unsigned gpuInstanceId, computeInstanceId; } nvmlProcessInfo_v2_t;
typedef nvmlProcessInfo_v2_t nvmlProcessInfo_t;
typedef struct { unsigned gpu, memory; } nvmlUtilization_t;
typedef struct { unsigned version, sensorType; int temperature; } nvmlTemperature_t;
typedef struct { char busIdLegacy[16]; unsigned domain, bus, device, pciDeviceId, pciSubSystemId; char busId[32]; } nvmlPciInfo_t;
typedef struct { unsigned char clusterUuid[16]; unsigned status, cliqueId; unsigned char state; } nvmlGpuFabricInfo_t;
typedef struct { unsigned version; unsigned char clusterUuid[16]; unsigned status, cliqueId; unsigned char state; unsigned healthMask; } nvmlGpuFabricInfo_v2_t;
typedef nvmlGpuFabricInfo_v2_t nvmlGpuFabricInfoV_t;
typedef struct { nvmlDevice_t device; unsigned long long eventType, eventData; unsigned gpuInstanceId, computeInstanceId; } nvmlEventData_t;
typedef struct {
  unsigned fieldId, scopeId;
  long long timestamp, latencyUsec;
  unsigned valueType, nvmlReturn;
  union { unsigned uiVal; unsigned long long ullVal; } value;
} nvmlFieldValue_t;
enum {
  NVML_SUCCESS = 0, NVML_ERROR_INVALID_ARGUMENT = 2, NVML_ERROR_NOT_SUPPORTED = 3, NVML_ERROR_INSUFFICIENT_SIZE = 7,
  NVML_ERROR_TIMEOUT = 10, NVML_ERROR_ARGUMENT_VERSION_MISMATCH = 25, NVML_ERROR_UNKNOWN = 999,
  NVML_P2P_CAPS_INDEX_NVLINK = 2, NVML_P2P_STATUS_OK = 0, NVML_P2P_STATUS_NOT_SUPPORTED = 5,
  NVML_TOPOLOGY_SINGLE = 10, NVML_TOPOLOGY_SYSTEM = 50, NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1, NVML_VOLATILE_ECC = 0,
  NVML_VALUE_TYPE_UNSIGNED_INT = 1, NVML_FI_DEV_GET_GPU_RECOVERY_ACTION = 230, nvmlEventTypeXidCriticalError = 8,
};
#define NVML_STRUCT_VERSION(name, number) (unsigned)(sizeof(nvml##name##_v##number##_t) | (number << 24U))
