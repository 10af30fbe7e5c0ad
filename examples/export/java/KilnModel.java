import com.sun.jna.Library;
import com.sun.jna.Memory;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.IntByReference;
import com.sun.jna.ptr.PointerByReference;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.ReadWriteLock;
import java.util.concurrent.locks.ReentrantReadWriteLock;

/** A model that onnxkiln exported. Safe from many threads. Needs Java 17 or later, and JNA. */
public final class KilnModel implements AutoCloseable {
    /** The values are a float[], an int[], a long[] or a String[], in row-major order. */
    public record Tensor(Object values, long... shape) {}

    /** A call failed. The status is one of the header's kiln_status. */
    public static final class KilnException extends RuntimeException {
        public final int status;

        KilnException(int status, String message) {
            super(message);
            this.status = status;
        }
    }

    /** The functions of the header. A virtual thread may move between calls, so each gives its own message. */
    private interface Functions extends Library {
        int kiln_abi_version();

        int kiln_open_with_message(String weights, int threads, PointerByReference model, byte[] message, long size);

        int kiln_run_with_message(Pointer model, Pointer inputs, int count, Pointer cancel,
                PointerByReference result, byte[] message, long size);

        Pointer kiln_outputs(Pointer result, IntByReference count);

        void kiln_release(Pointer result);

        void kiln_close(Pointer model);
    }

    private static final int ABI_VERSION = 1, FLOAT32 = 1, INT32 = 6, INT64 = 7, STRING = 8;
    // Where the fields of a kiln_tensor are.
    private static final int NAME = 0, DTYPE = 8, RANK = 12, SHAPE = 16, DATA = 24, TENSOR_BYTES = 32;
    private static final int MESSAGE_BYTES = 2048;
    private static final String UTF8 = "UTF-8";

    private final Functions library;
    private final ReadWriteLock lock = new ReentrantReadWriteLock();
    private Pointer model;

    /** Open NAME's library and weights in a folder. 0 threads means all usable cores. */
    public KilnModel(Path folder, String name, int threads) {
        String file = folder.resolve(System.mapLibraryName(name)).toAbsolutePath().toString();
        library = Native.load(file, Functions.class, Map.of(Library.OPTION_STRING_ENCODING, UTF8));
        if (library.kiln_abi_version() != ABI_VERSION) {
            throw new UnsupportedOperationException(name + " has another version of the C interface");
        }
        var opened = new PointerByReference();
        byte[] message = new byte[MESSAGE_BYTES];
        String weights = folder.resolve(name + ".weights").toString();
        check(library.kiln_open_with_message(weights, threads, opened, message, message.length), message);
        model = opened.getValue();
    }

    /** The outputs by name, in the model's order. */
    public Map<String, Tensor> run(Map<String, Tensor> inputs) {
        lock.readLock().lock();
        try (var arena = new Arena()) {
            if (model == null) throw new IllegalStateException("the model is closed");
            Pointer tensors = arena.allocate((long) TENSOR_BYTES * inputs.size());
            long at = 0;
            for (var input : inputs.entrySet()) {
                write(tensors.share(at++ * TENSOR_BYTES), input.getKey(), input.getValue(), arena);
            }
            var result = new PointerByReference();
            byte[] message = new byte[MESSAGE_BYTES];
            check(library.kiln_run_with_message(model, tensors, inputs.size(), null, result, message, message.length),
                    message);
            try {
                return readOutputs(result.getValue());
            } finally {
                library.kiln_release(result.getValue());
            }
        } finally {
            lock.readLock().unlock();
        }
    }

    @Override
    public void close() {
        lock.writeLock().lock();
        try {
            if (model != null) library.kiln_close(model);
            model = null;
        } finally {
            lock.writeLock().unlock();
        }
    }

    /** Native memory that lasts for one call. */
    private static final class Arena implements AutoCloseable {
        private final List<Memory> blocks = new ArrayList<>();

        Pointer allocate(long bytes) {
            blocks.add(new Memory(bytes + 1));
            return blocks.get(blocks.size() - 1);
        }

        Pointer copy(String text) {
            if (text.indexOf(0) >= 0) throw new IllegalArgumentException("a string holds the character U+0000");
            Pointer copy = allocate(text.getBytes(StandardCharsets.UTF_8).length);
            copy.setString(0, text, UTF8);
            return copy;
        }

        @Override
        public void close() {
            blocks.forEach(Memory::close);
        }
    }

    private static void write(Pointer to, String name, Tensor tensor, Arena arena) {
        Object given = tensor.values();
        int dtype = given instanceof float[] ? FLOAT32 : given instanceof int[] ? INT32
                : given instanceof long[] ? INT64 : given instanceof String[] ? STRING : 0;
        if (dtype == 0) throw new IllegalArgumentException(name + " is not a float[], int[], long[] or String[]");
        int count = count(tensor.shape());
        if (java.lang.reflect.Array.getLength(given) != count) {
            throw new IllegalArgumentException("the values of " + name + " do not fill its shape");
        }
        Pointer data = arena.allocate((dtype == INT64 || dtype == STRING ? 8L : 4L) * count);
        switch (dtype) {
            case FLOAT32 -> data.write(0, (float[]) given, 0, count);
            case INT32 -> data.write(0, (int[]) given, 0, count);
            case INT64 -> data.write(0, (long[]) given, 0, count);
            default -> data.write(0, Arrays.stream((String[]) given).map(arena::copy).toArray(Pointer[]::new), 0, count);
        }
        Pointer shape = arena.allocate(8L * tensor.shape().length);
        shape.write(0, tensor.shape(), 0, tensor.shape().length);
        to.setPointer(NAME, arena.copy(name));
        to.setInt(DTYPE, dtype);
        to.setInt(RANK, tensor.shape().length);
        to.setPointer(SHAPE, shape);
        to.setPointer(DATA, data);
    }

    private Map<String, Tensor> readOutputs(Pointer result) {
        var outputs = new IntByReference();
        Pointer first = library.kiln_outputs(result, outputs);
        Map<String, Tensor> answer = new LinkedHashMap<>();
        for (long at = 0; at < outputs.getValue(); at++) {
            Pointer from = first.share(at * TENSOR_BYTES), data = from.getPointer(DATA);
            String name = from.getPointer(NAME).getString(0, UTF8);
            long[] shape = from.getPointer(SHAPE).getLongArray(0, from.getInt(RANK));
            Object values = switch (from.getInt(DTYPE)) {
                case FLOAT32 -> data.getFloatArray(0, count(shape));
                case INT32 -> data.getIntArray(0, count(shape));
                case INT64 -> data.getLongArray(0, count(shape));
                case STRING -> data.getStringArray(0, count(shape), UTF8);
                default -> throw new UnsupportedOperationException(name + " has dtype " + from.getInt(DTYPE));
            };
            answer.put(name, new Tensor(values, shape));
        }
        return answer;
    }

    private static int count(long[] shape) {
        return Math.toIntExact(Arrays.stream(shape).reduce(1, Math::multiplyExact));
    }

    private static void check(int status, byte[] message) {
        if (status != 0) throw new KilnException(status, Native.toString(message, UTF8));
    }
}
