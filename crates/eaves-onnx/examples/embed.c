/* Runs a rewritten encoder on one text, and prints its first output: embed MODEL LIBRARY TOKEN...
 *
 * LIBRARY is what `eaves onnx --path` prints. Registering it is all that eaves adds to a program. */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_TOKENS = 512 };
static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

int main(int count, char **arguments) {
    if (count < 4 || count - 3 > MOST_TOKENS) {
        fprintf(stderr, "usage: embed MODEL LIBRARY TOKEN...\n");
        return 2;
    }
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "embed", &env));
    check(ort->CreateSessionOptions(&options));
    check(ort->RegisterCustomOpsLibrary_V2(options, arguments[2]));
    check(ort->CreateSession(env, arguments[1], options, &session));

    static int64_t numbers[3][MOST_TOKENS];
    const int64_t shape[] = {1, count - 3};
    for (int token = 0; token < shape[1]; token++) {
        numbers[0][token] = atoll(arguments[3 + token]);
        numbers[1][token] = numbers[0][token] != 0;
    }
    OrtMemoryInfo *memory;
    OrtValue *inputs[3], *output = NULL;
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    for (int i = 0; i < 3; i++) {
        check(ort->CreateTensorWithDataAsOrtValue(memory, numbers[i], sizeof numbers[i], shape, 2,
                                                  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &inputs[i]));
    }
    const char *names[] = {"input_ids", "attention_mask", "token_type_ids", "last_hidden_state"};
    check(ort->Run(session, NULL, names, (const OrtValue *const *)inputs, 3, names + 3, 1, &output));

    OrtTensorTypeAndShapeInfo *info;
    size_t size;
    void *states;
    check(ort->GetTensorTypeAndShape(output, &info));
    check(ort->GetTensorShapeElementCount(info, &size));
    check(ort->GetTensorMutableData(output, &states));
    for (size_t i = 0; i < size; i++) printf("%.9g\n", ((float *)states)[i]);

    ort->ReleaseTensorTypeAndShapeInfo(info);
    ort->ReleaseValue(output);
    for (int i = 0; i < 3; i++) ort->ReleaseValue(inputs[i]);
    ort->ReleaseMemoryInfo(memory);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}
