// A stand-in for the part of Core Video that exports use. It records when a texture is let go.

import Metal

public typealias CFString = String
public typealias CFDictionary = [String: Any]
public typealias CVReturn = Int32
public typealias OSType = UInt32
public final class CFAllocator {}

public let kCVMetalTextureUsage: CFString = "MetalTextureUsage"
public let kCVPixelBufferPixelFormatTypeKey: CFString = "PixelFormatType"
public let kCVPixelBufferMetalCompatibilityKey: CFString = "MetalCompatibility"
public let kCVPixelFormatType_32BGRA: OSType = 1
public let kCVPixelFormatType_64RGBAHalf: OSType = 2
public let kCVPixelFormatType_128RGBAFloat: OSType = 3
public let kCVPixelFormatType_OneComponent8: OSType = 4
public let kCVPixelFormatType_OneComponent16Half: OSType = 5
public let kCVPixelFormatType_OneComponent32Float: OSType = 6
public let kCVPixelFormatType_DepthFloat16: OSType = 7
public let kCVPixelFormatType_DepthFloat32: OSType = 8
public let kCVPixelFormatType_24RGB: OSType = 9
public let kCVPixelFormatType_420YpCbCr8BiPlanarFullRange: OSType = 10
public let kCVPixelFormatType_420YpCbCr8BiPlanarVideoRange: OSType = 11

public final class CVPixelBuffer {
    let label: String, width: Int, height: Int, format: OSType, suitsMetal: Bool
    var isPlanar: Bool { format >= kCVPixelFormatType_420YpCbCr8BiPlanarFullRange }

    public init(_ label: String, _ shape: [Int], _ format: OSType, suitsMetal: Bool = true) {
        (self.label, height, width) = (label, shape[0], shape[1])
        (self.format, self.suitsMetal) = (format, suitsMetal)
    }
}

public final class CVMetalTexture {
    let texture: Texture
    init(_ texture: Texture) { self.texture = texture }
    deinit { record("release", ["label": texture.label!]) }
}

public final class CVMetalTextureCache {}

public func CVPixelBufferGetPixelFormatType(_ buffer: CVPixelBuffer) -> OSType { buffer.format }
public func CVPixelBufferGetWidth(_ buffer: CVPixelBuffer) -> Int { buffer.width }
public func CVPixelBufferGetHeight(_ buffer: CVPixelBuffer) -> Int { buffer.height }
public func CVPixelBufferGetWidthOfPlane(_ buffer: CVPixelBuffer, _ plane: Int) -> Int {
    buffer.isPlanar ? (buffer.width + plane) >> plane : 0
}
public func CVPixelBufferGetHeightOfPlane(_ buffer: CVPixelBuffer, _ plane: Int) -> Int {
    buffer.isPlanar ? (buffer.height + plane) >> plane : 0
}
public func CVMetalTextureGetTexture(_ image: CVMetalTexture) -> MTLTexture? { image.texture }

public func CVMetalTextureCacheCreate(
    _ allocator: CFAllocator?, _ cacheAttributes: CFDictionary?, _ device: MTLDevice,
    _ textureAttributes: CFDictionary?, _ cacheOut: UnsafeMutablePointer<CVMetalTextureCache?>
) -> CVReturn {
    record("cache")
    cacheOut.pointee = CVMetalTextureCache()
    return 0
}

public func CVMetalTextureCacheCreateTextureFromImage(
    _ allocator: CFAllocator?, _ cache: CVMetalTextureCache, _ image: CVPixelBuffer,
    _ attributes: CFDictionary?, _ format: MTLPixelFormat, _ width: Int, _ height: Int,
    _ plane: Int, _ textureOut: UnsafeMutablePointer<CVMetalTexture?>
) -> CVReturn {
    guard image.suitsMetal else { return -6684 }
    let usage = MTLTextureUsage(rawValue: attributes?[kCVMetalTextureUsage] as? UInt ?? 1)
    let label = image.isPlanar ? "\(image.label) \(plane)" : image.label
    textureOut.pointee = CVMetalTexture(Texture(label, [height, width], format, usage))
    return 0
}
