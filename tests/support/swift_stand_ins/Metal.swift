// A stand-in for the part of Metal that exports use, with the signatures of Apple's documentation.
// It runs no shader. It prints each command as a line of JSON, and stops where Metal's validation would.

@_exported import Foundation

public func record(_ event: String, _ fields: [String: Any] = [:]) {
    let all = fields.merging(["event": event]) { first, _ in first }
    print(String(decoding: try! JSONSerialization.data(withJSONObject: all), as: UTF8.self))
}

// MARK: Values

public enum MTLGPUFamily: Int {
    case apple3 = 1003, apple4, apple5, apple6, apple7, apple8, apple9, mac2 = 2002
}
public enum MTLPixelFormat {
    case invalid, r8Unorm, rg8Unorm, rgba8Unorm, bgra8Unorm, rgba8Unorm_srgb, bgra8Unorm_srgb
    case r16Unorm, rg16Unorm, rgba16Unorm, rgb10a2Unorm, bgr10a2Unorm
    case r16Float, rg16Float, rgba16Float, r32Float, rg32Float, rgba32Float
    case r8Uint, rg8Uint, rgba8Uint, r16Uint, rg16Uint, rgba16Uint, r32Uint, rg32Uint, rgba32Uint
    case r8Sint, rg8Sint, rgba8Sint, r16Sint, rg16Sint, rgba16Sint, r32Sint, rg32Sint, rgba32Sint
}
public enum MTLTextureType { case type2D, type2DArray, type3D }
public enum MTLStorageMode { case shared, managed, `private` }
public enum MTLReadWriteTextureTier { case tierNone, tier1, tier2 }
public enum MTLMathMode { case safe, relaxed, fast }
public enum MTLMathFloatingPointFunctions { case fast, precise }
public enum MTLLoadAction { case dontCare, load, clear }
public enum MTLStoreAction { case dontCare, store }
public enum MTLPrimitiveType { case triangle }

public struct MTLTextureUsage: OptionSet, Sendable {
    public let rawValue: UInt
    public init(rawValue: UInt) { self.rawValue = rawValue }
    public static let shaderRead = Self(rawValue: 1)
    public static let shaderWrite = Self(rawValue: 2)
    public static let renderTarget = Self(rawValue: 4)
}

public struct MTLResourceOptions: OptionSet, Sendable {
    public let rawValue: UInt
    public init(rawValue: UInt) { self.rawValue = rawValue }
    public static let storageModePrivate = Self(rawValue: 32)
}

public struct MTLSize {
    let extents: [Int]
    public init(width: Int, height: Int, depth: Int) { extents = [width, height, depth] }
}

public struct MTLRegion { let corners: [Int] }
public func MTLRegionMake2D(_ x: Int, _ y: Int, _ width: Int, _ height: Int) -> MTLRegion {
    MTLRegion(corners: [x, y, width, height])
}

// MARK: Descriptors

public final class MTLCompileOptions {
    public var fastMathEnabled = true
    public var mathMode = MTLMathMode.fast
    public var mathFloatingPointFunctions = MTLMathFloatingPointFunctions.fast
    public init() {}
}

public final class MTLTextureDescriptor {
    public var pixelFormat = MTLPixelFormat.rgba8Unorm, textureType = MTLTextureType.type2D
    public var width = 1, height = 1, arrayLength = 1
    public var usage = MTLTextureUsage.shaderRead, storageMode = MTLStorageMode.shared

    public class func texture2DDescriptor(
        pixelFormat: MTLPixelFormat, width: Int, height: Int, mipmapped: Bool
    ) -> MTLTextureDescriptor {
        let made = MTLTextureDescriptor()
        (made.pixelFormat, made.width, made.height) = (pixelFormat, width, height)
        return made
    }
}

public final class Attachment {
    public var pixelFormat = MTLPixelFormat.invalid
    public var texture: MTLTexture?
    public var loadAction = MTLLoadAction.dontCare, storeAction = MTLStoreAction.dontCare
}

public final class Attachments {
    let all = (0..<8).map { _ in Attachment() }
    public subscript(index: Int) -> Attachment! { all[index] }
}

public final class MTLRenderPipelineDescriptor {
    public var vertexFunction: MTLFunction?, fragmentFunction: MTLFunction?
    public let colorAttachments = Attachments()
    public init() {}
}

public final class MTLRenderPassDescriptor {
    public let colorAttachments = Attachments()
    public init() {}
}

// MARK: Protocols

public protocol MTLResource: AnyObject { var label: String? { get set } }
public protocol MTLBuffer: MTLResource {
    var length: Int { get }
    func contents() -> UnsafeMutableRawPointer
}
public protocol MTLTexture: MTLResource {
    var width: Int { get }
    var height: Int { get }
    var arrayLength: Int { get }
    var pixelFormat: MTLPixelFormat { get }
    var textureType: MTLTextureType { get }
    var usage: MTLTextureUsage { get }
    var isFramebufferOnly: Bool { get }
    func replace(
        region: MTLRegion, mipmapLevel: Int, slice: Int, withBytes: UnsafeRawPointer,
        bytesPerRow: Int, bytesPerImage: Int)
}
public protocol MTLFunction: AnyObject { var name: String { get } }
public protocol MTLLibrary: AnyObject {
    var device: MTLDevice { get }
    func makeFunction(name: String) -> MTLFunction?
}
public protocol MTLComputePipelineState: AnyObject {
    var maxTotalThreadsPerThreadgroup: Int { get }
    var staticThreadgroupMemoryLength: Int { get }
}
public protocol MTLRenderPipelineState: AnyObject {}
public protocol MTLDrawable: AnyObject {}
public protocol MTLCommandQueue: AnyObject { func makeCommandBuffer() -> MTLCommandBuffer? }

public protocol MTLDevice: AnyObject {
    var name: String { get }
    var maxThreadgroupMemoryLength: Int { get }
    var readWriteTextureSupport: MTLReadWriteTextureTier { get }
    var supports32BitFloatFiltering: Bool { get }
    func supportsFamily(_ family: MTLGPUFamily) -> Bool
    func makeCommandQueue() -> MTLCommandQueue?
    func makeLibrary(source: String, options: MTLCompileOptions?) throws -> MTLLibrary
    func makeComputePipelineState(function: MTLFunction) throws -> MTLComputePipelineState
    func makeRenderPipelineState(descriptor: MTLRenderPipelineDescriptor) throws
        -> MTLRenderPipelineState
    func makeBuffer(length: Int, options: MTLResourceOptions) -> MTLBuffer?
    func makeBuffer(bytes: UnsafeRawPointer, length: Int, options: MTLResourceOptions) -> MTLBuffer?
    func makeTexture(descriptor: MTLTextureDescriptor) -> MTLTexture?
}

public protocol MTLCommandBuffer: AnyObject {
    var retainedReferences: Bool { get }
    var error: Error? { get }
    func makeComputeCommandEncoder() -> MTLComputeCommandEncoder?
    func makeRenderCommandEncoder(descriptor: MTLRenderPassDescriptor) -> MTLRenderCommandEncoder?
    func makeBlitCommandEncoder() -> MTLBlitCommandEncoder?
    func addCompletedHandler(_ block: @escaping @Sendable (MTLCommandBuffer) -> Void)
    func present(_ drawable: MTLDrawable)
    func commit()
    func waitUntilCompleted()
}

public protocol MTLCommandEncoder: AnyObject { func endEncoding() }
public protocol MTLBlitCommandEncoder: MTLCommandEncoder {
    func fill(buffer: MTLBuffer, range: Range<Int>, value: UInt8)
}
public protocol MTLComputeCommandEncoder: MTLCommandEncoder {
    func setComputePipelineState(_ state: MTLComputePipelineState)
    func setBytes(_ bytes: UnsafeRawPointer, length: Int, index: Int)
    func setBuffer(_ buffer: MTLBuffer?, offset: Int, index: Int)
    func setTexture(_ texture: MTLTexture?, index: Int)
    func setThreadgroupMemoryLength(_ length: Int, index: Int)
    func dispatchThreadgroups(_ groups: MTLSize, threadsPerThreadgroup: MTLSize)
}
public protocol MTLRenderCommandEncoder: MTLCommandEncoder {
    func setRenderPipelineState(_ state: MTLRenderPipelineState)
    func setFragmentBytes(_ bytes: UnsafeRawPointer, length: Int, index: Int)
    func setFragmentBuffer(_ buffer: MTLBuffer?, offset: Int, index: Int)
    func setFragmentTexture(_ texture: MTLTexture?, index: Int)
    func drawPrimitives(type: MTLPrimitiveType, vertexStart: Int, vertexCount: Int)
}

public func MTLCreateSystemDefaultDevice() -> MTLDevice? { Device() }

// MARK: What records

/// No shader runs, so a loop's flag is set at every third reading.
private var readings = 0
private let flag = UnsafeMutablePointer<Int32>.allocate(capacity: 1)
/// Whether the host has waited since the last launch.
private var isIdle = true

private var resourceCount = 0
private func nextID() -> Int {
    resourceCount += 1
    return resourceCount
}

private func hex(_ bytes: UnsafeRawPointer, _ length: Int) -> String {
    let digits = UnsafeRawBufferPointer(start: bytes, count: length)
    return digits.map { String(Int($0) + 256, radix: 16).dropFirst() }.joined()
}

public final class Buffer: MTLBuffer {
    public var label: String?
    public let length: Int
    let id = nextID()
    public init(_ label: String?, _ length: Int) { (self.label, self.length) = (label, length) }
    var facts: [String: Any] { ["id": id, "label": label ?? "", "length": length] }
    var isPrivate = false

    public func contents() -> UnsafeMutableRawPointer {
        precondition(!isPrivate && isIdle)
        readings += 1
        flag.pointee = readings % 3 == 0 ? 1 : 0
        record("read", ["label": label ?? "", "value": flag.pointee])
        return UnsafeMutableRawPointer(flag)
    }
}

public final class Texture: MTLTexture {
    public var label: String?
    public let width: Int, height: Int, arrayLength: Int
    public let pixelFormat: MTLPixelFormat, textureType: MTLTextureType, usage: MTLTextureUsage
    public var isFramebufferOnly = false
    var isPrivate = false
    let id = nextID()

    /// `shape` is any slices, the height and the width.
    public init(
        _ label: String?, _ shape: [Int], _ format: MTLPixelFormat,
        _ usage: MTLTextureUsage = [.shaderRead, .shaderWrite, .renderTarget]
    ) {
        precondition(shape.allSatisfy { (1...16384).contains($0) })
        (self.label, pixelFormat, self.usage) = (label, format, usage)
        (width, height) = (shape[shape.count - 1], shape[shape.count - 2])
        (arrayLength, textureType) = shape.count == 3 ? (shape[0], .type2DArray) : (1, .type2D)
    }

    var facts: [String: Any] {
        let shape: [Int] = (textureType == .type2D ? [] : [arrayLength]) + [height, width]
        return [
            "id": id, "label": label ?? "", "shape": shape, "format": "\(pixelFormat)",
            "usage": usage.rawValue,
        ]
    }

    public func replace(
        region: MTLRegion, mipmapLevel: Int, slice: Int, withBytes: UnsafeRawPointer,
        bytesPerRow: Int, bytesPerImage: Int
    ) {
        precondition(!isPrivate && region.corners == [0, 0, width, height])
        let isZero = hex(withBytes, bytesPerRow * height).allSatisfy { $0 == "0" }
        record("replace", ["id": id, "slice": slice, "row": bytesPerRow, "is_zero": isZero])
    }
}

final class Function: MTLFunction {
    let name: String
    init(_ name: String) { self.name = name }
}

final class Library: MTLLibrary {
    let device: MTLDevice, source: String
    init(_ device: MTLDevice, _ source: String) { (self.device, self.source) = (device, source) }
    func makeFunction(name: String) -> MTLFunction? {
        source.contains(" \(name)(") ? Function(name) : nil
    }
}

public final class Pipeline: MTLComputePipelineState, MTLRenderPipelineState {
    let entry: String, formats: [MTLPixelFormat]
    public var maxTotalThreadsPerThreadgroup = 1024
    public let staticThreadgroupMemoryLength = 0
    public init(_ entry: String, _ formats: [MTLPixelFormat] = []) {
        (self.entry, self.formats) = (entry, formats)
    }
}

public final class Device: MTLDevice, MTLCommandQueue {
    public let name = "a stand-in", maxThreadgroupMemoryLength = 32768
    public let readWriteTextureSupport = MTLReadWriteTextureTier.tier2
    public let supports32BitFloatFiltering = false
    let family: MTLGPUFamily, threads: Int

    public init(_ family: MTLGPUFamily = .apple7, threads: Int = 1024) {
        (self.family, self.threads) = (family, threads)
    }

    public func supportsFamily(_ asked: MTLGPUFamily) -> Bool {
        asked.rawValue / 1000 == family.rawValue / 1000 && asked.rawValue <= family.rawValue
    }

    public func makeCommandQueue() -> MTLCommandQueue? { self }
    public func makeCommandBuffer() -> MTLCommandBuffer? { CommandBuffer() }

    public func makeLibrary(source: String, options: MTLCompileOptions?) throws -> MTLLibrary {
        let isSafe = options?.mathMode == .safe || options?.fastMathEnabled == false
        record("library", ["is_safe": isSafe])
        return Library(self, source)
    }

    public func makeComputePipelineState(function: MTLFunction) throws -> MTLComputePipelineState {
        record("pipeline", ["entry": function.name])
        let made = Pipeline(function.name)
        made.maxTotalThreadsPerThreadgroup = threads
        return made
    }

    public func makeRenderPipelineState(descriptor: MTLRenderPipelineDescriptor) throws
        -> MTLRenderPipelineState
    {
        let entry = descriptor.fragmentFunction!.name
        record("pipeline", ["entry": entry, "vertex": descriptor.vertexFunction!.name])
        let formats = descriptor.colorAttachments.all.map(\.pixelFormat)
        return Pipeline(entry, formats.filter { $0 != .invalid })
    }

    public func makeBuffer(length: Int, options: MTLResourceOptions) -> MTLBuffer? {
        precondition(length > 0)
        let made = Buffer(nil, length)
        made.isPrivate = options.contains(.storageModePrivate)
        record("allocate", ["id": made.id])
        return made
    }

    public func makeBuffer(bytes: UnsafeRawPointer, length: Int, options: MTLResourceOptions)
        -> MTLBuffer?
    {
        let made = Buffer(nil, length)
        record("table", ["id": made.id, "bytes": hex(bytes, length)])
        return made
    }

    public func makeTexture(descriptor: MTLTextureDescriptor) -> MTLTexture? {
        let slices = descriptor.textureType == .type2DArray ? [descriptor.arrayLength] : []
        let shape = slices + [descriptor.height, descriptor.width]
        let made = Texture(nil, shape, descriptor.pixelFormat, descriptor.usage)
        made.isPrivate = descriptor.storageMode == .private
        record("allocate", ["id": made.id])
        return made
    }
}

public final class CommandBuffer: MTLCommandBuffer {
    public let retainedReferences: Bool
    public let error: Error? = nil
    var isEncoding = false, isCommitted = false
    var handlers: [(MTLCommandBuffer) -> Void] = []
    public init(retainedReferences: Bool = true) { self.retainedReferences = retainedReferences }

    public func makeComputeCommandEncoder() -> MTLComputeCommandEncoder? { Encoder(self) }
    public func makeBlitCommandEncoder() -> MTLBlitCommandEncoder? { Encoder(self) }
    public func makeRenderCommandEncoder(descriptor: MTLRenderPassDescriptor)
        -> MTLRenderCommandEncoder?
    {
        let used = descriptor.colorAttachments.all.filter { $0.texture != nil }
        precondition(used.allSatisfy { $0.storeAction == .store })
        return Encoder(self, used.map { $0.texture as! Texture })
    }

    public func addCompletedHandler(_ block: @escaping @Sendable (MTLCommandBuffer) -> Void) {
        handlers.append(block)
    }
    public func present(_ drawable: MTLDrawable) { record("present") }
    public func commit() {
        precondition(!isEncoding && !isCommitted)
        isCommitted = true
    }
    public func waitUntilCompleted() {
        precondition(isCommitted)
        isIdle = true
        record("completed")
        handlers.forEach { $0(self) }
        handlers = []
    }
}

final class Encoder: MTLComputeCommandEncoder, MTLRenderCommandEncoder, MTLBlitCommandEncoder {
    let commands: CommandBuffer, targets: [Texture]
    var pipeline: Pipeline!
    var bound: [String: Any] = [:]

    init(_ commands: CommandBuffer, _ targets: [Texture] = []) {
        precondition(!commands.isEncoding, "another encoder is open")
        precondition(!commands.isCommitted)
        (self.commands, self.targets, commands.isEncoding) = (commands, targets, true)
        record("encoder")
    }

    deinit { precondition(!commands.isEncoding, "an encoder was not ended") }
    func endEncoding() { commands.isEncoding = false }

    func fill(buffer: MTLBuffer, range: Range<Int>, value: UInt8) {
        precondition(range.lowerBound == 0 && range.count % 4 == 0 && range.count <= buffer.length)
        record("fill", ["label": buffer.label!, "bytes": range.count, "value": value])
    }

    func setComputePipelineState(_ state: MTLComputePipelineState) { pipeline = state as? Pipeline }
    func setBytes(_ bytes: UnsafeRawPointer, length: Int, index: Int) {
        precondition(length <= 4096)
        bound["buffer \(index)"] = hex(bytes, length)
    }
    func setBuffer(_ buffer: MTLBuffer?, offset: Int, index: Int) {
        precondition(offset == 0)
        bound["buffer \(index)"] = (buffer as! Buffer).facts
    }
    func setTexture(_ texture: MTLTexture?, index: Int) {
        bound["texture \(index)"] = (texture as! Texture).facts
    }
    func setThreadgroupMemoryLength(_ length: Int, index: Int) {
        precondition(length % 16 == 0)
        bound["threadgroup \(index)"] = length
    }
    func dispatchThreadgroups(_ groups: MTLSize, threadsPerThreadgroup threads: MTLSize) {
        precondition(groups.extents.allSatisfy { $0 > 0 })
        launch(["groups": groups.extents, "threadgroup": threads.extents])
    }

    func setRenderPipelineState(_ state: MTLRenderPipelineState) { pipeline = state as? Pipeline }
    func setFragmentBytes(_ bytes: UnsafeRawPointer, length: Int, index: Int) {
        setBytes(bytes, length: length, index: index)
    }
    func setFragmentBuffer(_ buffer: MTLBuffer?, offset: Int, index: Int) {
        setBuffer(buffer, offset: offset, index: index)
    }
    func setFragmentTexture(_ texture: MTLTexture?, index: Int) { setTexture(texture, index: index) }
    func drawPrimitives(type: MTLPrimitiveType, vertexStart: Int, vertexCount: Int) {
        precondition(pipeline.formats == targets.map(\.pixelFormat), "the formats differ")
        launch(["vertices": [vertexStart, vertexCount], "attachments": targets.map(\.facts)])
    }

    private func launch(_ fields: [String: Any]) {
        isIdle = false
        record("launch", fields.merging(["entry": pipeline.entry, "bound": bound]) { a, _ in a })
    }
}
