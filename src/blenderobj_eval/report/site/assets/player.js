// Plays a preview: one video whose tiles are copied to all canvases at once, so the canvases stay synchronized.
"use strict";

const Player = (() => {
  const ROUNDING_TOLERANCE_FRAMES = 1e-3; // keeps a time on a frame boundary from flooring to the previous frame
  const MAX_HALF_SPEED_DURATION_S = 1.6;
  const MAX_QUARTER_SPEED_DURATION_S = 0.8;
  const video = getElement("preview-video");
  const playButton = getElement("play");
  const scrubber = getElement("scrubber");
  const speedSelect = getElement("speed");
  const frameBuffer = document.createElement("canvas"); // the video may advance between two tile copies
  let preview = null; // {file, size, fps}, where `size` is that of a tile
  let tiles = []; // each is {canvas, origin}
  let listeners = {};
  let pendingFrame = null; // the frame that was requested while the video was loading or seeking
  let hasUserSpeed = false; // the speed depends on the clip's duration until the user selects one
  let isPaused = false;

  const clampFrame = (frame) => Math.max(0, Math.min(Number(scrubber.max), Math.round(frame) || 0));
  const getFrame = () => Number(scrubber.value);
  const pauseVideo = () => video.pause();

  /** Copy the video's current image, whose index is `frame`, to the canvases. */
  function drawFrame(frame) {
    if (pendingFrame !== null || video.seeking || !video.videoWidth) return;
    const [width, height] = preview.size;
    if (frameBuffer.width !== video.videoWidth) frameBuffer.width = video.videoWidth;
    if (frameBuffer.height !== video.videoHeight) frameBuffer.height = video.videoHeight;
    frameBuffer.getContext("2d").drawImage(video, 0, 0);
    for (const { canvas, origin } of tiles) {
      canvas.getContext("2d").drawImage(frameBuffer, ...origin, width, height, 0, 0, width, height);
      canvas.dataset.frame = frame;
    }
    scrubber.value = frame;
    listeners.onFrame(frame);
  }

  function drawCurrentFrame() {
    if (!preview) listeners.onFrame(getFrame());
    else if (video.readyState >= video.HAVE_CURRENT_DATA) {
      drawFrame(clampFrame(Math.floor(video.currentTime * preview.fps + ROUNDING_TOLERANCE_FRAMES)));
    }
  }

  function runRenderLoop() {
    if (!video.requestVideoFrameCallback) {
      if (!video.paused) drawCurrentFrame();
      requestAnimationFrame(runRenderLoop);
      return;
    }
    video.requestVideoFrameCallback((_, { mediaTime }) => {
      const frame = clampFrame(mediaTime * (preview?.fps ?? 0));
      if (preview && (!video.paused || frame === getFrame())) drawFrame(frame);
      runRenderLoop();
    });
  }

  function applyPendingSeek() {
    if (pendingFrame === null || !preview || video.seeking || !video.readyState) return;
    video.currentTime = (pendingFrame + 0.5) / preview.fps;
    pendingFrame = null;
  }

  /** Pause at `frame`, or play if `frame` is null. */
  function setPlaybackState(frame) {
    isPaused = frame !== null;
    video.loop = !isPaused; // with looping, a seek to the last frame would wrap to the first
    playButton.setAttribute("aria-label", isPaused || !preview ? "Play" : "Pause");
    if (isPaused) {
      video.pause();
      pendingFrame = clampFrame(frame);
      scrubber.value = pendingFrame;
      applyPendingSeek();
    } else if (video.readyState) {
      video.play().catch(() => {}); // loading the next case may abort the play request
    }
    if (!preview) listeners.onFrame(getFrame());
  }

  /** Handle a user's request to pause at `frame`, which is rounded and clamped to the clip. */
  function pauseAtFrame(frame) {
    setPlaybackState(frame);
    listeners.onSeek(getFrame());
  }

  /** Handle a user's request to play from the current frame. */
  function resumePlayback() {
    setPlaybackState(null);
    listeners.onSeek(null);
  }

  const togglePlayback = () => preview && (isPaused ? resumePlayback() : pauseAtFrame(getFrame()));
  const stepFrames = (offset) => pauseAtFrame(getFrame() + offset);

  /** Return a seekable URL for `url`. Python's http.server has no range requests, which seeking needs. */
  async function getSeekableUrl(url) {
    if (location.protocol === "file:") return url;
    const response = await fetch(url);
    if (!response.ok) throw new Error(response.statusText);
    return URL.createObjectURL(await response.blob());
  }

  function loadPreview(nextPreview) {
    URL.revokeObjectURL(video.src);
    video.removeAttribute("src");
    video.load();
    preview = nextPreview;
    pendingFrame = null;
    scrubber.value = 0;
    playButton.disabled = !nextPreview;
    if (!nextPreview) return;
    getSeekableUrl(getVersionedUrl(nextPreview.file)).then(
      (url) => {
        if (preview === nextPreview) video.src = url;
        else URL.revokeObjectURL(url);
      },
      () => {
        if (preview === nextPreview) handleVideoError();
      },
    );
  }

  function handleVideoError() {
    const { file } = preview;
    loadPreview(null);
    listeners.onError(file);
  }

  /** Display `nextPreview` on `nextTiles`, paused at `frame`, or playing if `frame` is null. */
  function showPreview(nextPreview, nextTiles, frame) {
    const hasPreviewChanged = nextPreview !== preview;
    tiles = nextTiles;
    if (hasPreviewChanged) loadPreview(nextPreview);
    const isPausedAtFrame = isPaused && frame === getFrame();
    if (hasPreviewChanged || !isPausedAtFrame) setPlaybackState(frame);
    drawCurrentFrame();
  }

  function applySpeed() {
    video.defaultPlaybackRate = video.playbackRate = Number(speedSelect.value);
  }

  /** Return the default playback rate. Short clips are slowed, since they are hard to follow. */
  function getDefaultSpeed(durationSeconds) {
    if (durationSeconds > MAX_HALF_SPEED_DURATION_S) return 1;
    return durationSeconds > MAX_QUARTER_SPEED_DURATION_S ? 0.5 : 0.25;
  }

  /** Set the length and the frame rate of the clip for the next call of `showPreview`. */
  function setClipFormat(frameCount, fps) {
    scrubber.max = frameCount - 1;
    if (!hasUserSpeed) speedSelect.value = getDefaultSpeed(frameCount / fps);
    applySpeed();
  }

  /**
   * Attach the event handlers. `onFrame(frame)` is called for every displayed frame,
   * `onSeek(frame)` when the user pauses or seeks, `onSeek(null)` when the user resumes playback,
   * and `onError(file)` for a video that can't be played.
   */
  function initialize({ onFrame, onSeek, onError }) {
    listeners = { onFrame, onSeek, onError };
    speedSelect.onchange = () => {
      hasUserSpeed = true;
      applySpeed();
    };
    scrubber.oninput = () => pauseAtFrame(getFrame());
    playButton.onclick = togglePlayback;
    video.onloadeddata = video.onseeked = () => {
      applyPendingSeek();
      drawCurrentFrame();
      const isViewVisible = Boolean(playButton.offsetParent);
      if (!isPaused && video.paused && isViewVisible) setPlaybackState(null);
    };
    video.onerror = handleVideoError;
    runRenderLoop();
  }

  return { initialize, setClipFormat, showPreview, pauseAtFrame, stepFrames, togglePlayback, getFrame, pauseVideo };
})();
