import static java.lang.foreign.MemoryLayout.PathElement.groupElement;
import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_FLOAT;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.FunctionDescriptor;
import java.lang.foreign.Linker;
import java.lang.foreign.MemoryLayout;
import java.lang.foreign.MemorySegment;
import java.lang.foreign.SymbolLookup;
import java.lang.invoke.MethodHandle;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.concurrent.locks.ReadWriteLock;
import java.util.concurrent.locks.ReentrantReadWriteLock;

/** A model that onnxkiln exported. Safe from many threads. Needs Java 22 or later. */
public final class KilnModel implements AutoCloseable {
    /** The values are a float[], an int[] or a long[], in row-major order. An output's may be a String[]. */
    public record Tensor(Object values, long... shape) {}

    /** A call failed. The status is one of the header's kiln_status. */
    public static final class KilnException extends RuntimeException {
        public final int status;

        KilnException(int status, String message) {
            super(message);
            this.status = status;
        }
    }

    private static final int ABI_VERSION = 1, FLOAT32 = 1, INT32 = 6, INT64 = 7, STRING = 8;
    private static final MemoryLayout TENSOR = MemoryLayout.structLayout(
            ADDRESS.withName("name"), JAVA_INT.withName("dtype"), JAVA_INT.withName("rank"),
            ADDRESS.withName("shape"), ADDRESS.withName("data"));
    private static final long NAME = offset("name"), DTYPE = offset("dtype"), RANK = offset("rank"),
            SHAPE = offset("shape"), DATA = offset("data");

    private final SymbolLookup library;
    private final MethodHandle run, outputs, release, close, error;
    private final ReadWriteLock lock = new ReentrantReadWriteLock();
    private MemorySegment model;

    /** Open NAME's library and weights in a folder. 0 threads means all usable cores. */
    public KilnModel(Path folder, String name, int threads) {
        library = SymbolLookup.libraryLookup(folder.resolve(System.mapLibraryName(name)), Arena.global());
        if ((int) call(find("kiln_abi_version", JAVA_INT)) != ABI_VERSION) {
            throw new UnsupportedOperationException(name + " has another version of the C interface");
        }
        run = find("kiln_run", JAVA_INT, ADDRESS, ADDRESS, JAVA_INT, ADDRESS);
        outputs = find("kiln_outputs", ADDRESS, ADDRESS, ADDRESS);
        release = find("kiln_release", null, ADDRESS);
        close = find("kiln_close", null, ADDRESS);
        error = find("kiln_error", ADDRESS);
        try (Arena arena = Arena.ofConfined()) {
            MemorySegment path = arena.allocateFrom(folder.resolve(name + ".weights").toString());
            MemorySegment opened = arena.allocate(ADDRESS);
            check(call(find("kiln_open", JAVA_INT, ADDRESS, JAVA_INT, ADDRESS), path, threads, opened));
            model = opened.get(ADDRESS, 0);
        }
    }

    /** The outputs by name, in the model's order. */
    public Map<String, Tensor> run(Map<String, Tensor> inputs) {
        lock.readLock().lock();
        try (Arena arena = Arena.ofConfined()) {
            if (model == null) throw new IllegalStateException("the model is closed");
            MemorySegment tensors = arena.allocate(TENSOR, inputs.size());
            long at = 0;
            for (var input : inputs.entrySet()) {
                write(tensors.asSlice(at++ * TENSOR.byteSize()), input.getKey(), input.getValue(), arena);
            }
            MemorySegment place = arena.allocate(ADDRESS);
            check(call(run, model, tensors, inputs.size(), place));
            MemorySegment result = place.get(ADDRESS, 0);
            try {
                return readOutputs(result, arena);
            } finally {
                call(release, result);
            }
        } finally {
            lock.readLock().unlock();
        }
    }

    @Override
    public void close() {
        lock.writeLock().lock();
        try {
            if (model != null) call(close, model);
            model = null;
        } finally {
            lock.writeLock().unlock();
        }
    }

    private static void write(MemorySegment to, String name, Tensor tensor, Arena arena) {
        MemorySegment data = switch (tensor.values()) {
            case float[] values -> arena.allocateFrom(JAVA_FLOAT, values);
            case int[] values -> arena.allocateFrom(JAVA_INT, values);
            case long[] values -> arena.allocateFrom(JAVA_LONG, values);
            default -> throw new IllegalArgumentException(name + " is not a float[], int[] or long[]");
        };
        int dtype = tensor.values() instanceof float[] ? FLOAT32 : tensor.values() instanceof int[] ? INT32 : INT64;
        if (data.byteSize() != bytes(dtype, tensor.shape())) {
            throw new IllegalArgumentException("the values of " + name + " do not fill its shape");
        }
        to.set(ADDRESS, NAME, arena.allocateFrom(name));
        to.set(JAVA_INT, DTYPE, dtype);
        to.set(JAVA_INT, RANK, tensor.shape().length);
        to.set(ADDRESS, SHAPE, arena.allocateFrom(JAVA_LONG, tensor.shape()));
        to.set(ADDRESS, DATA, data);
    }

    private Map<String, Tensor> readOutputs(MemorySegment result, Arena arena) {
        MemorySegment count = arena.allocate(JAVA_INT);
        MemorySegment first = (MemorySegment) call(outputs, result, count);
        Map<String, Tensor> answer = new LinkedHashMap<>();
        first.reinterpret(count.get(JAVA_INT, 0) * TENSOR.byteSize()).elements(TENSOR).forEach(from -> {
            String name = string(from.get(ADDRESS, NAME));
            long[] shape = from.get(ADDRESS, SHAPE).reinterpret(8L * from.get(JAVA_INT, RANK)).toArray(JAVA_LONG);
            int dtype = from.get(JAVA_INT, DTYPE);
            MemorySegment data = from.get(ADDRESS, DATA).reinterpret(bytes(dtype, shape));
            Object values = switch (dtype) {
                case FLOAT32 -> data.toArray(JAVA_FLOAT);
                case INT32 -> data.toArray(JAVA_INT);
                case INT64 -> data.toArray(JAVA_LONG);
                case STRING -> data.elements(ADDRESS).map(at -> string(at.get(ADDRESS, 0))).toArray(String[]::new);
                default -> throw new UnsupportedOperationException(name + " has dtype " + dtype);
            };
            answer.put(name, new Tensor(values, shape));
        });
        return answer;
    }

    private static long bytes(int dtype, long[] shape) {
        return Arrays.stream(shape).reduce(dtype == INT64 || dtype == STRING ? 8 : 4, Math::multiplyExact);
    }

    private static long offset(String field) {
        return TENSOR.byteOffset(groupElement(field));
    }

    private static String string(MemorySegment address) {
        return address.reinterpret(Long.MAX_VALUE).getString(0);
    }

    private void check(Object status) {
        if ((int) status != 0) throw new KilnException((int) status, string((MemorySegment) call(error)));
    }

    private MethodHandle find(String function, MemoryLayout returns, MemoryLayout... takes) {
        var signature = returns == null ? FunctionDescriptor.ofVoid(takes) : FunctionDescriptor.of(returns, takes);
        return Linker.nativeLinker().downcallHandle(library.find(function).orElseThrow(), signature);
    }

    private static Object call(MethodHandle function, Object... arguments) {
        try {
            return function.invokeWithArguments(arguments);
        } catch (Throwable cause) {
            throw new IllegalStateException(cause);
        }
    }
}
