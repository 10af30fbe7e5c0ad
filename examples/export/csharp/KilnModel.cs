using System.Runtime.InteropServices;

/// <summary>The values are a float[], an int[] or a long[], in row-major order. An output's may be a string[].</summary>
public sealed record Tensor(Array Values, params long[] Shape);

/// <summary>A call failed. The status is one of the header's kiln_status.</summary>
public sealed class KilnException(int status, string? message) : Exception(message)
{
    public int Status { get; } = status;
}

/// <summary>A model that onnxkiln exported. Safe from many threads.</summary>
public sealed unsafe class KilnModel : SafeHandle
{
    const int AbiVersion = 1, Float32 = 1, Int32 = 6, Int64 = 7, Text = 8;

    [StructLayout(LayoutKind.Sequential)]
    record struct KilnTensor(nint Name, int DType, int Rank, nint Shape, nint Data);

    delegate int AbiVersionFunction();
    delegate nint ErrorFunction();
    delegate int OpenFunction([MarshalAs(UnmanagedType.LPUTF8Str)] string weights, int threads, out nint model);
    // Passing the SafeHandle keeps the model open until the run returns.
    delegate int RunFunction(SafeHandle model, KilnTensor[] inputs, int count, out nint result);
    delegate KilnTensor* OutputsFunction(nint result, out int count);
    delegate void FreeFunction(nint handle);

    readonly nint library;
    readonly RunFunction run;
    readonly OutputsFunction outputs;
    readonly FreeFunction release, close;
    readonly ErrorFunction error;

    /// <summary>Open NAME's library and weights in a folder. 0 threads means all usable cores.</summary>
    public KilnModel(string folder, string name, int threads = 0) : base(0, ownsHandle: true)
    {
        var file = OperatingSystem.IsWindows() ? $"{name}.dll" : OperatingSystem.IsMacOS() ? $"lib{name}.dylib" : $"lib{name}.so";
        library = NativeLibrary.Load(Path.GetFullPath(Path.Combine(folder, file)));
        if (Find<AbiVersionFunction>("kiln_abi_version")() != AbiVersion)
            throw new NotSupportedException($"{name} has another version of the C interface");
        run = Find<RunFunction>("kiln_run");
        outputs = Find<OutputsFunction>("kiln_outputs");
        release = Find<FreeFunction>("kiln_release");
        close = Find<FreeFunction>("kiln_close");
        error = Find<ErrorFunction>("kiln_error");
        Check(Find<OpenFunction>("kiln_open")(Path.Combine(folder, $"{name}.weights"), threads, out handle));
    }

    public override bool IsInvalid => handle == 0;

    /// <summary>The outputs by name.</summary>
    public Dictionary<string, Tensor> Run(IReadOnlyDictionary<string, Tensor> inputs)
    {
        List<GCHandle> pins = [];
        nint Pin(Array array)
        {
            pins.Add(GCHandle.Alloc(array, GCHandleType.Pinned));
            return pins[^1].AddrOfPinnedObject();
        }

        nint result = 0;
        try
        {
            var tensors = inputs.Select(input => new KilnTensor(
                Pin(System.Text.Encoding.UTF8.GetBytes(input.Key + '\0')), CheckedDType(input.Key, input.Value),
                input.Value.Shape.Length, Pin(input.Value.Shape), Pin(input.Value.Values))).ToArray();
            Check(run(this, tensors, tensors.Length, out result));
            var first = outputs(result, out var count);
            return new Span<KilnTensor>(first, count).ToArray()
                .ToDictionary(output => Marshal.PtrToStringUTF8(output.Name)!, Copy);
        }
        finally
        {
            release(result);
            pins.ForEach(pin => pin.Free());
        }
    }

    protected override bool ReleaseHandle()
    {
        close(handle);
        return true;
    }

    static int Count(long[] shape) => checked((int)shape.Aggregate(1L, (count, size) => checked(count * size)));

    static int CheckedDType(string name, Tensor tensor) => tensor.Values switch
    {
        _ when tensor.Values.Length != Count(tensor.Shape) =>
            throw new ArgumentException($"the values of {name} do not fill its shape"),
        float[] => Float32,
        int[] => Int32,
        long[] => Int64,
        _ => throw new ArgumentException($"{name} is not a float[], int[] or long[]"),
    };

    static Tensor Copy(KilnTensor output)
    {
        var shape = new Span<long>((void*)output.Shape, output.Rank).ToArray();
        Array values = output.DType switch
        {
            Float32 => new Span<float>((void*)output.Data, Count(shape)).ToArray(),
            Int32 => new Span<int>((void*)output.Data, Count(shape)).ToArray(),
            Int64 => new Span<long>((void*)output.Data, Count(shape)).ToArray(),
            Text => Array.ConvertAll(new Span<nint>((void*)output.Data, Count(shape)).ToArray(), Marshal.PtrToStringUTF8),
            _ => throw new NotSupportedException($"an output has dtype {output.DType}"),
        };
        return new Tensor(values, shape);
    }

    T Find<T>(string function) =>
        Marshal.GetDelegateForFunctionPointer<T>(NativeLibrary.GetExport(library, function));

    void Check(int status)
    {
        if (status != 0) throw new KilnException(status, Marshal.PtrToStringUTF8(error()));
    }
}
