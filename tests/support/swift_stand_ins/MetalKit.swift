// A stand-in for MTKView, whose drawables have the size and the usage that it was asked for.

@_exported import Metal

public protocol CAMetalDrawable: MTLDrawable { var texture: MTLTexture { get } }

@MainActor public protocol MTKViewDelegate: NSObjectProtocol {
    func draw(in view: MTKView)
    func mtkView(_ view: MTKView, drawableSizeWillChange size: CGSize)
}

public final class Drawable: CAMetalDrawable {
    public let texture: MTLTexture
    public init(_ texture: MTLTexture) { self.texture = texture }
}

@MainActor public final class MTKView {
    public weak var delegate: MTKViewDelegate?
    public var isPaused = false, framebufferOnly = true, autoResizeDrawable = true
    public var drawableSize = CGSize(width: 1, height: 1)
    public init(frame: CGRect, device: MTLDevice?) {}
    public func draw() { delegate?.draw(in: self) }

    public var currentDrawable: CAMetalDrawable? {
        let shape = [Int(drawableSize.height), Int(drawableSize.width)]
        let texture = Texture("drawable", shape, .bgra8Unorm, framebufferOnly ? .renderTarget : [])
        texture.isFramebufferOnly = framebufferOnly
        return Drawable(texture)
    }
}
