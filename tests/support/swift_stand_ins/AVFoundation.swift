// The signatures that examples/LiveCamera.swift uses, from Apple's documentation. No camera runs.

@_exported import CoreVideo
@_exported import Foundation

public final class CMSampleBuffer {
    let image: CVPixelBuffer
    public init(_ image: CVPixelBuffer) { self.image = image }
}
public func CMSampleBufferGetImageBuffer(_ buffer: CMSampleBuffer) -> CVPixelBuffer? { buffer.image }

public enum AVMediaType { case video }
public final class AVCaptureConnection { public init() {} }
public class AVCaptureOutput { public init() {} }

public final class AVCaptureDevice {
    public class func `default`(for mediaType: AVMediaType) -> AVCaptureDevice? { AVCaptureDevice() }
}
public final class AVCaptureDeviceInput { public init(device: AVCaptureDevice) throws {} }

public protocol AVCaptureVideoDataOutputSampleBufferDelegate: NSObjectProtocol {
    func captureOutput(
        _ output: AVCaptureOutput, didOutput sampleBuffer: CMSampleBuffer,
        from connection: AVCaptureConnection)
}

public final class AVCaptureVideoDataOutput: AVCaptureOutput {
    public var videoSettings: [String: Any]!
    public func setSampleBufferDelegate(
        _ delegate: AVCaptureVideoDataOutputSampleBufferDelegate?, queue: DispatchQueue?
    ) {}
}

public final class AVCaptureSession {
    public init() {}
    public func canAddInput(_ input: AVCaptureDeviceInput) -> Bool { true }
    public func canAddOutput(_ output: AVCaptureOutput) -> Bool { true }
    public func addInput(_ input: AVCaptureDeviceInput) {}
    public func addOutput(_ output: AVCaptureOutput) {}
    public func startRunning() {}
}
