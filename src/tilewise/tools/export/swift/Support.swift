// What __CLASS__ needs of Metal and Core Video. Nothing here depends on its shaders.

import CoreVideo
import Foundation
import Metal

// MARK: Errors

extension __CLASS__ {
    /// An argument or a GPU that will not do. An `encode` that throws has encoded nothing.
    public struct Failure: LocalizedError, CustomStringConvertible {
        public let description: String
        public var errorDescription: String? { description }

        init(_ reason: String) { description = "__CLASS__: \(reason)" }
    }

    func openedEncoder<Encoder>(_ encoder: Encoder?) throws -> Encoder {
        try Self.made(encoder, "a command buffer or an encoder")
    }

    static func made<Thing>(_ thing: Thing?, _ name: String) throws -> Thing {
        guard let thing else { throw Failure("Metal could not make \(name)") }
        return thing
    }
}

// MARK: Shaders and pipelines

extension __CLASS__ {
    static func checkFamily(_ device: MTLDevice, _ family: MTLGPUFamily, _ name: String) throws {
        #if targetEnvironment(simulator)
        let isCapable = true
        #else
        let isCapable = device.supportsFamily(.mac2)
        #endif
        // Only the later families' code has SIMD-group operations, which count on Apple's GPUs.
        if device.supportsFamily(family) || (family == .apple4 && isCapable) { return }
        let remedy = family == .apple4 ? "" : "; export it with family=\"apple4\""
        throw Failure("it needs \(name) or later, and this is \(device.name)\(remedy)")
    }

    static func contents(of file: String) throws -> Data {
        #if SWIFT_PACKAGE
        let bundle = Bundle.module
        #else
        let bundle = Bundle(for: Self.self)
        #endif
        guard let url = bundle.url(forResource: file, withExtension: nil, subdirectory: "Shaders")
        else { throw Failure("Shaders/\(file) is missing; add Shaders to the bundle as a folder") }
        return try Data(contentsOf: url)
    }

    /// The shaders are compiled here, as a package cannot turn fast maths off when it is built.
    static func makeLibrary(_ device: MTLDevice, _ file: String) throws -> MTLLibrary {
        let options = MTLCompileOptions()
        #if compiler(>=6)
        if #available(iOS 18, macOS 15, tvOS 18, visionOS 2, *) {
            options.mathMode = .safe
            options.mathFloatingPointFunctions = .precise
        } else {
            options.fastMathEnabled = false
        }
        #else
        options.fastMathEnabled = false
        #endif
        let source = String(decoding: try contents(of: file), as: UTF8.self)
        return try device.makeLibrary(source: source, options: options)
    }

    static func makeFunction(_ library: MTLLibrary, _ name: String) throws -> MTLFunction {
        guard let function = library.makeFunction(name: name) else {
            throw Failure("the library has no function \(name)")
        }
        return function
    }

    static func makeKernel(
        _ library: MTLLibrary, _ name: String, threads: Int
    ) throws -> MTLComputePipelineState {
        let function = try makeFunction(library, name)
        let pipeline = try library.device.makeComputePipelineState(function: function)
        let limit = pipeline.maxTotalThreadsPerThreadgroup
        guard threads <= limit else {
            throw Failure("\(name) has \(threads) threads in a group, and this GPU runs \(limit)")
        }
        return pipeline
    }

    /// A fragment shader. Metal needs a pipeline for each set of formats that it draws to.
    final class Draw {
        private let device: MTLDevice
        private let descriptor = MTLRenderPipelineDescriptor()
        private var pipelines: [[MTLPixelFormat]: MTLRenderPipelineState] = [:]

        init(
            _ library: MTLLibrary, vertex: String, fragment: String, formats: [MTLPixelFormat]
        ) throws {
            device = library.device
            descriptor.vertexFunction = try makeFunction(library, vertex)
            descriptor.fragmentFunction = try makeFunction(library, fragment)
            _ = try pipeline(for: formats)
        }

        func pipeline(for formats: [MTLPixelFormat]) throws -> MTLRenderPipelineState {
            if let known = pipelines[formats] { return known }
            for (index, format) in formats.enumerated() {
                descriptor.colorAttachments[index].pixelFormat = format
            }
            let pipeline = try device.makeRenderPipelineState(descriptor: descriptor)
            pipelines[formats] = pipeline
            return pipeline
        }
    }
}

// MARK: Checks

extension __CLASS__ {
    /// Formats that a shader reads and writes alike.
    enum Texels: String {
        case unorm8 = "8-bit unorm, and not sRGB", float = "float or unorm"
        case uint8, uint16, uint32, sint8, sint16, sint32

        /// Those of one, two and four channels.
        var formats: [[MTLPixelFormat]] {
            switch self {
            case .unorm8: return [[.r8Unorm], [.rg8Unorm], [.rgba8Unorm, .bgra8Unorm]]
            case .uint8: return [[.r8Uint], [.rg8Uint], [.rgba8Uint]]
            case .uint16: return [[.r16Uint], [.rg16Uint], [.rgba16Uint]]
            case .uint32: return [[.r32Uint], [.rg32Uint], [.rgba32Uint]]
            case .sint8: return [[.r8Sint], [.rg8Sint], [.rgba8Sint]]
            case .sint16: return [[.r16Sint], [.rg16Sint], [.rgba16Sint]]
            case .sint32: return [[.r32Sint], [.rg32Sint], [.rgba32Sint]]
            case .float:
                return [
                    [.r32Float, .r16Float, .r16Unorm, .r8Unorm],
                    [.rg32Float, .rg16Float, .rg16Unorm, .rg8Unorm],
                    [
                        .rgba32Float, .rgba16Float, .rgba16Unorm, .rgb10a2Unorm, .bgr10a2Unorm,
                        .rgba8Unorm, .bgra8Unorm, .rgba8Unorm_srgb, .bgra8Unorm_srgb,
                    ],
                ]
            }
        }
    }

    func checkThat(_ holds: Bool, _ reason: @autoclosure () -> String) throws {
        if !holds { throw Failure(reason()) }
    }

    func checkRange(_ value: Int, _ name: String, _ range: ClosedRange<Int>) throws {
        try checkThat(
            range.contains(value),
            "\(name) is \(value), and must be from \(range.lowerBound) to \(range.upperBound)")
    }

    func checkCommandBuffer(_ commandBuffer: MTLCommandBuffer) throws {
        // A temporary may be replaced while the GPU still uses it.
        try checkThat(commandBuffer.retainedReferences, "the command buffer must retain references")
    }

    /// Threads would race to read what others write.
    func checkApart(read: [String: AnyObject], written: [String: AnyObject]) throws {
        for (name, array) in written {
            for (other, each) in [read, written].joined() where other != name && each === array {
                throw Failure("\(name) is written, and so cannot also be \(other)")
            }
        }
    }

    /// The elements in a padded row, and from one row to the next.
    typealias Rows = (length: Int, stride: Int)

    private func bytesIn(
        _ name: String, _ shape: [Int], _ itemBytes: Int, _ rows: Rows?
    ) throws -> Int {
        var count = shape.reduce(1.0) { $0 * Double(max($1, 0)) }
        if let rows, count > 0 {
            count += (count / Double(rows.length) - 1) * Double(rows.stride - rows.length)
        }
        try checkThat(count <= 0x1p30, "\(name) would be \(shape), which is over 2^30 values")
        return Int(count) * itemBytes
    }

    func checkBuffer(
        _ buffer: MTLBuffer, _ name: String, shape: [Int], itemBytes: Int, rows: Rows? = nil,
        inWords: Bool = false
    ) throws {
        var bytes = try bytesIn(name, shape, itemBytes, rows)
        if inWords { bytes = (bytes + 3) / 4 * 4 }
        try checkThat(
            buffer.length >= bytes,
            "\(name) has \(buffer.length) bytes, and needs \(bytes) for the shape \(shape)")
    }

    /// `shape` is the slices if it is an array, the height and the width.
    func checkTexture(
        _ texture: MTLTexture, _ name: String, shape: [Int], texels: Texels, channels: Int,
        usage: MTLTextureUsage
    ) throws {
        let isArray = shape.count == 3
        try checkThat(
            texture.textureType == (isArray ? .type2DArray : .type2D),
            "\(name) must be a 2D texture\(isArray ? " array" : "")")
        let found: [Int] = (isArray ? [texture.arrayLength] : []) + [texture.height, texture.width]
        func size(_ shape: [Int]) -> String {
            shape.reversed().map { "\($0)" }.joined(separator: " x ")
        }
        try checkThat(found == shape, "\(name) is \(size(found)), and must be \(size(shape))")
        try checkThat(
            texels.formats[(min(channels, 3) - 1)...].joined().contains(texture.pixelFormat),
            "\(name)'s pixel format must be \(texels.rawValue), with \(channels) or more channels")
        let uses: [(MTLTextureUsage, String)] = [
            (.shaderRead, ".shaderRead"), (.shaderWrite, ".shaderWrite"),
            (.renderTarget, ".renderTarget"),
        ]
        for (use, spelt) in uses where usage.contains(use) {
            let remedy = texture.isFramebufferOnly ? "; set the view's framebufferOnly to false" : ""
            // An empty usage is `.unknown`, which allows any.
            try checkThat(
                texture.usage.isEmpty || texture.usage.contains(use),
                "\(name)'s usage must include \(spelt)\(remedy)")
        }
    }

    /// For a texture that one kernel both reads and writes.
    func checkReadWrite(_ texture: MTLTexture, _ name: String) throws {
        let first: [MTLPixelFormat] = [.r32Float, .r32Uint, .r32Sint]
        let second: [MTLPixelFormat] = [
            .rgba32Float, .rgba32Uint, .rgba32Sint, .rgba16Float, .rgba16Uint, .rgba16Sint,
            .rgba8Unorm, .rgba8Uint, .rgba8Sint, .r16Float, .r16Uint, .r16Sint,
            .r8Unorm, .r8Uint, .r8Sint,
        ]
        let tier = device.readWriteTextureSupport
        let allowed = tier == .tier2 ? first + second : tier == .tier1 ? first : []
        try checkThat(
            allowed.contains(texture.pixelFormat),
            "this GPU cannot both read and write \(name)'s pixel format; export it with buffers")
    }

    /// For a texture that a sampler interpolates.
    func checkFiltering(_ texture: MTLTexture, _ name: String) throws {
        let wide: [MTLPixelFormat] = [.r32Float, .rg32Float, .rgba32Float]
        try checkThat(
            device.supports32BitFloatFiltering || !wide.contains(texture.pixelFormat),
            "this GPU cannot filter \(name)'s 32-bit floats; use 16, or export without sampler=True")
    }

    func checkThreadgroupMemory(_ pipeline: MTLComputePipelineState, _ lengths: [Int]) throws {
        let bytes = lengths.reduce(pipeline.staticThreadgroupMemoryLength, +)
        let limit = device.maxThreadgroupMemoryLength
        try checkThat(
            bytes <= limit && lengths.allSatisfy { $0 >= 0 },
            "these arguments need \(bytes) bytes of threadgroup memory, and this GPU has \(limit)")
    }
}

// MARK: Temporaries, tables and state

extension __CLASS__ {
    static func makeTable(_ device: MTLDevice, _ file: String) throws -> MTLBuffer {
        let bytes = [UInt8](try contents(of: file))
        return try made(device.makeBuffer(bytes: bytes, length: bytes.count, options: []), file)
    }

    /// Metal fills a new buffer with zeros.
    func newBuffer(
        _ name: String, shape: [Int], itemBytes: Int, rows: Rows? = nil,
        options: MTLResourceOptions = []
    ) throws -> MTLBuffer {
        let length = max((try bytesIn(name, shape, itemBytes, rows) + 15) / 16 * 16, 16)
        let buffer = try Self.made(device.makeBuffer(length: length, options: options), name)
        buffer.label = name
        return buffer
    }

    private func newTexture(
        _ name: String, shape: [Int], format: MTLPixelFormat, usage: MTLTextureUsage,
        isPrivate: Bool
    ) throws -> MTLTexture {
        let extents = shape.reversed().map { max($0, 1) }
        try checkThat(
            zip(extents, [16384, 16384, 2048]).allSatisfy { $0 <= $1 },
            "\(name) would be \(shape), which is too large for a texture; export it with buffers")
        let descriptor = MTLTextureDescriptor.texture2DDescriptor(
            pixelFormat: format, width: extents[0], height: extents[1], mipmapped: false)
        if shape.count == 3 {
            descriptor.textureType = .type2DArray
            descriptor.arrayLength = extents[2]
        }
        descriptor.usage = usage
        if isPrivate { descriptor.storageMode = .private }
        let texture = try Self.made(device.makeTexture(descriptor: descriptor), name)
        texture.label = name
        return texture
    }

    func zeroedTexture(
        _ name: String, shape: [Int], format: MTLPixelFormat, texelBytes: Int,
        usage: MTLTextureUsage
    ) throws -> MTLTexture {
        let texture = try newTexture(
            name, shape: shape, format: format, usage: usage, isPrivate: false)
        let zeros = [UInt8](repeating: 0, count: texture.height * texture.width * texelBytes)
        for slice in 0..<texture.arrayLength {
            texture.replace(
                region: MTLRegionMake2D(0, 0, texture.width, texture.height), mipmapLevel: 0,
                slice: slice, withBytes: zeros, bytesPerRow: texture.width * texelBytes,
                bytesPerImage: 0)
        }
        return texture
    }

    func temporaryBuffer(
        _ name: String, shape: [Int], itemBytes: Int, isShared: Bool = false
    ) throws -> MTLBuffer {
        let bytes = try bytesIn(name, shape, itemBytes, nil)
        if let held = heldBuffers[name], held.length >= bytes { return held }
        heldBuffers[name] = nil
        let buffer = try newBuffer(
            name, shape: shape, itemBytes: itemBytes, options: isShared ? [] : .storageModePrivate)
        heldBuffers[name] = buffer
        return buffer
    }

    func temporaryTexture(
        _ name: String, shape: [Int], format: MTLPixelFormat, usage: MTLTextureUsage
    ) throws -> MTLTexture {
        if let held = heldTextures[name], held.shape == shape { return held.texture }
        heldTextures[name] = nil
        let texture = try newTexture(
            name, shape: shape, format: format, usage: usage, isPrivate: true)
        heldTextures[name] = (texture, shape)
        return texture
    }

    func encodeZeros(
        _ buffer: MTLBuffer, _ name: String, shape: [Int], itemBytes: Int, rows: Rows? = nil,
        to commandBuffer: MTLCommandBuffer
    ) throws {
        let bytes = (try bytesIn(name, shape, itemBytes, rows) + 3) / 4 * 4
        let encoder = try openedEncoder(commandBuffer.makeBlitCommandEncoder())
        encoder.fill(buffer: buffer, range: 0..<bytes, value: 0)
        encoder.endEncoding()
    }
}

// MARK: Pixel buffers

extension __CLASS__ {
    /// A plane of `pixelBuffer` as a texture, with no copy. Both are kept until `commandBuffer`
    /// completes. NV12 has its luma in plane 0, and its chroma in plane 1.
    public func makeTexture(
        from pixelBuffer: CVPixelBuffer, plane: Int = 0, usage: MTLTextureUsage = .shaderRead,
        for commandBuffer: MTLCommandBuffer
    ) throws -> MTLTexture {
        let formats = try planesOf(pixelBuffer)
        try checkThat(
            formats.indices.contains(plane),
            "the pixel buffer has no plane \(plane); luma and chroma come from NV12 (420v or 420f)")
        if textureCache == nil {
            _ = CVMetalTextureCacheCreate(nil, nil, device, nil, &textureCache)
        }
        let cache = try Self.made(textureCache, "a texture cache")
        var width = CVPixelBufferGetWidth(pixelBuffer), height = CVPixelBufferGetHeight(pixelBuffer)
        if formats.count > 1 {
            width = CVPixelBufferGetWidthOfPlane(pixelBuffer, plane)
            height = CVPixelBufferGetHeightOfPlane(pixelBuffer, plane)
        }
        let attributes = [kCVMetalTextureUsage as String: usage.rawValue] as CFDictionary
        var wrapped: CVMetalTexture?
        let status = CVMetalTextureCacheCreateTextureFromImage(
            nil, cache, pixelBuffer, attributes, formats[plane], width, height, plane, &wrapped)
        guard let wrapper = wrapped, let texture = CVMetalTextureGetTexture(wrapper) else {
            throw Failure(
                "Core Video made no texture of the pixel buffer (error \(status)); "
                    + "create it with kCVPixelBufferMetalCompatibilityKey")
        }
        // A command buffer retains the texture, but a pool would still reuse its pixels.
        let kept = Kept(objects: [pixelBuffer, wrapper])
        commandBuffer.addCompletedHandler { _ in withExtendedLifetime(kept) {} }
        return texture
    }

    /// A shader would take the red of a colour picture for its grey.
    func checkNotColour(_ pixelBuffer: CVPixelBuffer, _ name: String) throws {
        let format = try planesOf(pixelBuffer)[0]
        try checkThat(
            Texels.float.formats[0].contains(format),
            "\(name) has one channel, so its pixel buffer must have one, or be NV12")
    }

    private struct Kept: @unchecked Sendable {
        let objects: [AnyObject]
    }

    private func planesOf(_ pixelBuffer: CVPixelBuffer) throws -> [MTLPixelFormat] {
        switch CVPixelBufferGetPixelFormatType(pixelBuffer) {
        case kCVPixelFormatType_32BGRA: return [.bgra8Unorm]
        case kCVPixelFormatType_64RGBAHalf: return [.rgba16Float]
        case kCVPixelFormatType_128RGBAFloat: return [.rgba32Float]
        case kCVPixelFormatType_OneComponent8: return [.r8Unorm]
        case kCVPixelFormatType_OneComponent16Half, kCVPixelFormatType_DepthFloat16:
            return [.r16Float]
        case kCVPixelFormatType_OneComponent32Float, kCVPixelFormatType_DepthFloat32:
            return [.r32Float]
        case kCVPixelFormatType_420YpCbCr8BiPlanarFullRange,
            kCVPixelFormatType_420YpCbCr8BiPlanarVideoRange:
            return [.r8Unorm, .rg8Unorm]
        default:
            throw Failure("a pixel buffer must be 32BGRA, NV12, float RGBA or of one channel")
        }
    }
}
