// An ordinary user of ONNX Runtime's C++ API, which knows nothing of onnxkiln.
// Usage: program MODEL STEP... It prints what each step sees. ORT_PATH names a library to load.
#define ORT_API_MANUAL_INIT
#include <dlfcn.h>
#include <onnxruntime_cxx_api.h>

#include <atomic>
#include <cstdio>
#include <fstream>
#include <string>
#include <thread>

constexpr int WIDTH = 256;
const char *INPUTS[] = {"x", "scale", "turns"}, *OUTPUTS[] = {"y", "total"};

struct Feed {
    std::vector<float> x, scale;
    int64_t turns;
    std::vector<Ort::Value> values;

    // The model gives the rows and the scales one name, and ONNX Runtime broadcasts a single scale.
    Feed(int64_t rows, int64_t scales, int64_t loop_turns = 4)
        : x(rows * WIDTH), scale(scales, 2), turns(loop_turns) {
        for (size_t n = 0; n < x.size(); n++) x[n] = n % 7;
        auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
        int64_t x_shape[] = {rows, WIDTH}, scale_shape[] = {scales, 1};
        values.push_back(Ort::Value::CreateTensor(memory, x.data(), x.size(), x_shape, 2));
        values.push_back(
            Ort::Value::CreateTensor(memory, scale.data(), scale.size(), scale_shape, 2));
        values.push_back(Ort::Value::CreateTensor(memory, &turns, 1, nullptr, 0));
    }
};

void show(Ort::Value &y, Ort::Value &total) {
    auto info = y.GetTensorTypeAndShapeInfo();
    double sum = 0;
    for (size_t n = 0; n < info.GetElementCount(); n++)
        sum += y.GetTensorMutableData<float>()[n] * (n % 5);
    printf("%d rows, sum %.0f, total %g\n", (int)info.GetShape()[0], sum,
           *total.GetTensorMutableData<float>());
}

void run(Ort::Session &session, const Feed &feed, const Ort::RunOptions &options = {}) {
    try {
        auto outputs = session.Run(options, INPUTS, feed.values.data(), 3, OUTPUTS, 2);
        show(outputs[0], outputs[1]);
    } catch (const Ort::Exception &error) {
        std::string message = error.what();
        bool was_cancelled = message.find("due to terminate flag") != message.npos;
        printf("error %d: %s\n", error.GetOrtErrorCode(),
               was_cancelled ? "cancelled" : error.what());
    }
}

void run_bound(Ort::Session &session, const Feed &feed) {
    Ort::IoBinding binding(session);
    for (int n = 0; n < 3; n++) binding.BindInput(INPUTS[n], feed.values[n]);
    auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    for (auto name : OUTPUTS) binding.BindOutput(name, memory);
    session.Run({}, binding);
    auto outputs = binding.GetOutputValues();
    show(outputs[0], outputs[1]);
}

void run_async(Ort::Session &session, const Feed &feed) {
    std::atomic<bool> is_done = false;
    Ort::Value outputs[] = {Ort::Value(nullptr), Ort::Value(nullptr)};
    Ort::RunOptions options;
    auto callback = [](void *flag, OrtValue **, size_t, OrtStatusPtr) {
        *(std::atomic<bool> *)flag = true;
    };
    session.RunAsync(options, INPUTS, feed.values.data(), 3, OUTPUTS, outputs, 2, callback,
                     &is_done);
    while (!is_done) std::this_thread::yield();
    show(outputs[0], outputs[1]);
}

void run_and_cancel(Ort::Session &session) {
    Ort::RunOptions options;
    std::thread later([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        options.SetTerminate();
    });
    run(session, Feed(1, 1, 1LL << 50), options);
    later.join();
}

void describe(Ort::Session &session) {
    Ort::AllocatorWithDefaultOptions allocator;
    auto show_edge = [](const char *name, const Ort::TypeInfo &type) {
        auto info = type.GetTensorTypeAndShapeInfo();
        printf("%s: type %d", name, info.GetElementType());
        for (auto size : info.GetShape()) printf(" %d", (int)size);
        for (auto axis : info.GetSymbolicDimensions()) printf(" '%s'", axis);
        puts("");
    };
    for (size_t n = 0; n < session.GetInputCount(); n++)
        show_edge(session.GetInputNameAllocated(n, allocator).get(), session.GetInputTypeInfo(n));
    for (size_t n = 0; n < session.GetOutputCount(); n++)
        show_edge(session.GetOutputNameAllocated(n, allocator).get(), session.GetOutputTypeInfo(n));
    puts(session.GetModelMetadata().LookupCustomMetadataMapAllocated("voice", allocator).get());
}

int count_threads() {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != "Threads:") continue;
    int count;
    return status >> count, count;
}

int main(int count, char **words) {
    const char *path = getenv("ORT_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : nullptr;
    auto base =
        path ? ((decltype(OrtGetApiBase) *)dlsym(library, "OrtGetApiBase"))() : OrtGetApiBase();
    Ort::InitApi(base->GetApi(21));
    Ort::Env environment(ORT_LOGGING_LEVEL_FATAL);
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(2).DisableMemPattern().AddConfigEntry(
        "session.intra_op.allow_spinning", "0");
    Ort::Session session(nullptr);
    std::vector<float> ones(WIDTH * WIDTH, 1);
    int64_t square[] = {WIDTH, WIDTH};
    auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    auto other_weights = Ort::Value::CreateTensor(memory, ones.data(), ones.size(), square, 2);
    int threads_before = count_threads();

    for (int n = 2; n < count; n++) {
        std::string step = words[n];
        if (step == "path") session = Ort::Session(environment, words[1], options.Clone());
        if (step == "bytes") {
            std::ifstream file(words[1], std::ios::binary);
            std::string data(std::istreambuf_iterator<char>(file), {});
            session = Ort::Session(environment, data.data(), data.size(), options);
        }
        if (step == "add-cpu") {
            using Append = OrtStatus *(OrtSessionOptions *, int);
            ((Append *)dlsym(library, "OrtSessionOptionsAppendExecutionProvider_CPU"))(options, 1);
        }
        if (step == "add-weights") options.AddInitializer("w", other_weights);
        if (step == "add-entry") options.AddConfigEntry("session.disable_quant_qdq", "1");
        if (step == "one-thread") options.SetIntraOpNumThreads(1);
        if (step == "three-threads") options.SetIntraOpNumThreads(3);
        if (step == "delete") remove(words[1]);
        if (step == "describe") describe(session);
        if (step == "run") run(session, Feed(512, 512));
        if (step == "broadcast") run(session, Feed(3, 1));
        if (step == "mistake") run(session, Feed(3, 2));
        if (step == "bind") run_bound(session, Feed(3, 3));
        if (step == "bind-broadcast") run_bound(session, Feed(3, 1));
        if (step == "async") run_async(session, Feed(3, 3));
        if (step == "cancel") run_and_cancel(session);
        if (step == "count-threads") printf("%d more threads\n", count_threads() - threads_before);
    }
}
