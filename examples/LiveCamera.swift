// From the camera to the screen, through the package that live_camera.py saves.
//
// Keep a LiveCamera, put its view on the screen, and call start(). The app's Info.plist needs
// NSCameraUsageDescription. Frames arrive in landscape. It is written for Xcode 16 or later, and
// has not run on Apple hardware.

@preconcurrency import AVFoundation
import Glow
import MetalKit

@MainActor
final class LiveCamera: NSObject, MTKViewDelegate,
    @preconcurrency AVCaptureVideoDataOutputSampleBufferDelegate  // it is called on the main queue
{
    struct Unavailable: Error {}

    let view: MTKView
    var level: Float = 180

    private let session = AVCaptureSession()
    private let queue: MTLCommandQueue
    private let glow: Glow
    private var frame: CVPixelBuffer?

    init(device: MTLDevice) throws {
        guard let camera = AVCaptureDevice.default(for: .video), let queue = device.makeCommandQueue()
        else { throw Unavailable() }
        self.queue = queue
        glow = try Glow(device: device)
        view = MTKView(frame: .zero, device: device)
        super.init()

        view.delegate = self
        view.isPaused = true  // the camera sets the pace
        view.framebufferOnly = false  // a compute kernel writes the drawable
        view.autoResizeDrawable = false  // it has the frame's size, and the layer scales it

        let input = try AVCaptureDeviceInput(device: camera)
        let output = AVCaptureVideoDataOutput()
        output.videoSettings = [
            kCVPixelBufferPixelFormatTypeKey as String: kCVPixelFormatType_420YpCbCr8BiPlanarFullRange,
            kCVPixelBufferMetalCompatibilityKey as String: true,
        ]
        output.setSampleBufferDelegate(self, queue: .main)
        guard session.canAddInput(input), session.canAddOutput(output) else { throw Unavailable() }
        session.addInput(input)
        session.addOutput(output)
    }

    func start() {
        DispatchQueue.global().async { [session] in session.startRunning() }  // it blocks
    }

    func captureOutput(
        _ output: AVCaptureOutput, didOutput sampleBuffer: CMSampleBuffer,
        from connection: AVCaptureConnection
    ) {
        guard let frame = CMSampleBufferGetImageBuffer(sampleBuffer) else { return }
        self.frame = frame
        view.drawableSize = CGSize(
            width: CVPixelBufferGetWidth(frame), height: CVPixelBufferGetHeight(frame))
        view.draw()
    }

    func draw(in view: MTKView) {
        guard let frame, let drawable = view.currentDrawable,
            let commandBuffer = queue.makeCommandBuffer()
        else { return }
        do {
            try glow.encode(to: commandBuffer, frame: frame, result: drawable.texture, level: level)
            commandBuffer.present(drawable)
        } catch {
            print(error)
        }
        commandBuffer.commit()
    }

    func mtkView(_ view: MTKView, drawableSizeWillChange size: CGSize) {}
}
