/* The part of ONNX Runtime's binary interface that we use.
 *
 * Its C API is a table of function pointers. Versions only ever append to it, so each function has
 * a fixed place. All of those below exist since version 16. A function returns null on success.
 */
#ifndef ORT_ABI_H
#define ORT_ABI_H

#include <stddef.h>
#include <stdint.h>

#define ORT_VERSION 16

typedef struct OrtStatus OrtStatus;
typedef struct OrtEnv OrtEnv;
typedef struct OrtSession OrtSession;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtRunOptions OrtRunOptions;
typedef struct OrtValue OrtValue;
typedef struct OrtShape OrtShape;
typedef struct OrtBinding OrtBinding;
typedef struct OrtDomain OrtDomain;
typedef struct OrtContext OrtContext; /* The inputs and outputs of one run of a node. */

typedef struct {
    void **(*get_api)(uint32_t version);
    const char *(*get_version)(void);
} OrtApiBase;

enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };

/* The place, the name and the parameters of each function. */
#define ORT_FUNCTIONS(F)                                                                           \
    F(0, CreateStatus, int code, const char *message)                                              \
    F(7, CreateSession, OrtEnv *, const char *path, OrtSessionOptions *, OrtSession **)            \
    F(8, CreateSessionFromArray, OrtEnv *, const void *, size_t, OrtSessionOptions *,              \
      OrtSession **)                                                                               \
    F(9, Run, OrtSession *, OrtRunOptions *, const char *const *, OrtValue *const *, size_t,       \
      const char *const *, size_t, OrtValue **)                                                    \
    F(10, CreateSessionOptions, OrtSessionOptions **)                                              \
    F(12, CloneSessionOptions, OrtSessionOptions *, OrtSessionOptions **)                          \
    F(13, SetSessionExecutionMode, OrtSessionOptions *, int)                                       \
    F(22, SetSessionLogSeverityLevel, OrtSessionOptions *, int)                                    \
    F(23, SetSessionGraphOptimizationLevel, OrtSessionOptions *, int)                              \
    F(24, SetIntraOpNumThreads, OrtSessionOptions *, int)                                          \
    F(26, CreateCustomOpDomain, const char *, OrtDomain **)                                        \
    F(27, CustomOpDomain_Add, OrtDomain *, const void *operator)                                   \
    F(28, AddCustomOpDomain, OrtSessionOptions *, OrtDomain *)                                     \
    F(46, RunOptionsSetTerminate, OrtRunOptions *)                                                 \
    F(51, GetTensorMutableData, OrtValue *, void **)                                               \
    F(52, FillStringTensor, OrtValue *, const char *const *, size_t)                               \
    F(60, GetTensorElementType, OrtShape *, int32_t *)                                             \
    F(61, GetDimensionsCount, OrtShape *, size_t *)                                                \
    F(62, GetDimensions, OrtShape *, int64_t *, size_t)                                            \
    F(65, GetTensorTypeAndShape, OrtValue *, OrtShape **)                                          \
    F(90, KernelContext_GetInput, OrtContext *, size_t, OrtValue **)                               \
    F(91, KernelContext_GetOutput, OrtContext *, size_t, const int64_t *, size_t, OrtValue **)     \
    F(93, ReleaseStatus, OrtStatus *)                                                              \
    F(95, ReleaseSession, OrtSession *)                                                            \
    F(96, ReleaseValue, OrtValue *)                                                                \
    F(99, ReleaseTensorTypeAndShapeInfo, OrtShape *)                                               \
    F(100, ReleaseSessionOptions, OrtSessionOptions *)                                             \
    F(120, DisablePerSessionThreads, OrtSessionOptions *)                                          \
    F(127, GetStringTensorElementLength, OrtValue *, size_t index, size_t *)                       \
    F(128, GetStringTensorElement, OrtValue *, size_t length, size_t index, void *)                \
    F(130, AddSessionConfigEntry, OrtSessionOptions *, const char *key, const char *value)         \
    F(133, RunWithBinding, OrtSession *, OrtRunOptions *, OrtBinding *)                            \
    F(134, CreateIoBinding, OrtSession *, OrtBinding **)                                           \
    F(147, SetGlobalIntraOpNumThreads, void *, int)                                                \
    F(168, CreateSessionSharingWeights, OrtEnv *, const char *, OrtSessionOptions *, void *,       \
      OrtSession **)                                                                               \
    F(169, CreateSessionFromArraySharingWeights, OrtEnv *, const void *, size_t,                   \
      OrtSessionOptions *, void *, OrtSession **)                                                  \
    F(238, GetSessionConfigEntry, OrtSessionOptions *, const char *key, char *, size_t *)          \
    F(260, RunAsync, OrtSession *, OrtRunOptions *, const char *const *, OrtValue *const *,        \
      size_t, const char *const *, size_t, OrtValue **, OrtCallback *, void *)

#define ORT_LAST_PLACE 284 /* The table of ONNX Runtime 1.21 has at least this place. */

typedef void OrtCallback(void *user_data, OrtValue **outputs, size_t count, OrtStatus *);

/* The Release functions return nothing, which a caller that ignores the result cannot tell. */
#define ORT_DECLARE(place, name, ...)                                                              \
    enum { ORT_PLACE_##name = place };                                                             \
    typedef OrtStatus *Ort##name(__VA_ARGS__);
ORT_FUNCTIONS(ORT_DECLARE)

#define ORT(api, name) ((Ort##name *)(api)[ORT_PLACE_##name])
#define MESSAGE_OF(api, status) ((const char *(*)(OrtStatus *))(api)[2])(status)

#define ORT_TRY(call)                                                                              \
    do {                                                                                           \
        OrtStatus *status_ = (call);                                                               \
        if (status_) return status_;                                                               \
    } while (0)

/* What `onnxkiln exec` adds to the custom operator of a library. Each is called during a run. */
typedef struct {
    const volatile int32_t *(*cancel_flag)(void);
    /* Called if the library refuses a run. It may set `outputs` from `inputs` in another way. */
    OrtStatus *(*run_elsewhere)(const char *cause, const char *const *input_names,
                                OrtValue *const *inputs, size_t, const char *const *output_names,
                                size_t, OrtValue **outputs);
} OperatorHooks;

/* A library that was built for the cache, with KILN_IN_CACHE, has this as `onnxkiln_register`. */
typedef OrtStatus *RegisterOperator(void **api, OrtSessionOptions *, int32_t threads,
                                    const OperatorHooks *hooks);

#endif
