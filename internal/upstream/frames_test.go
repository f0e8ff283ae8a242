package upstream

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
)

func framed(t testing.TB, write func(*http2.Framer) error) []byte {
	var out bytes.Buffer
	require.NoError(t, write(http2.NewFramer(&out, nil)))
	return out.Bytes()
}

func limiting(t testing.TB, streams uint32) []byte {
	return framed(t, func(f *http2.Framer) error {
		return f.WriteSettings(http2.Setting{ID: http2.SettingMaxFrameSize, Val: 1 << 14}, http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: streams})
	})
}

func TestATapFindsTheLatestLimitHoweverTheBytesAreCut(t *testing.T) {
	lookalike := framed(t, func(f *http2.Framer) error { return f.WriteData(1, false, limiting(t, 7)) })
	sent := slices.Concat(limiting(t, 100), framed(t, (*http2.Framer).WriteSettingsAck), limiting(t, 128), lookalike)
	for size := range sent {
		var tap frameTap
		require.Equal(t, math.MaxInt32, tap.streamLimit())
		for piece := range slices.Chunk(sent, size+1) {
			tap.see(piece)
		}
		require.Equal(t, 128, tap.streamLimit())
	}
}

func TestATapHearsAnswersAndNotPings(t *testing.T) {
	var tap frameTap
	answer := framed(t, func(f *http2.Framer) error { return f.WriteData(1, false, make([]byte, 100)) })
	tap.see(answer[:50])
	partly := tap.heard.Load()
	require.Positive(t, partly)
	tap.see(answer[50:])
	wholly := tap.heard.Load()
	require.Greater(t, wholly, partly)

	tap.see(framed(t, func(f *http2.Framer) error { return f.WritePing(true, [8]byte{}) }))
	tap.see(framed(t, func(f *http2.Framer) error { return f.WriteWindowUpdate(0, 1) }))
	require.Equal(t, wholly, tap.heard.Load())
}

func FuzzTap(f *testing.F) {
	f.Add(limiting(f, 128), uint8(3))
	f.Add([]byte("\x00\x00\x07\x04\x00\x00\x00\x00\x00\x00\x03\x00\x00\x00\x05\x00"), uint8(0))
	f.Fuzz(func(t *testing.T, sent []byte, size uint8) {
		var whole, cut frameTap
		whole.see(sent)
		for piece := range slices.Chunk(sent, int(size)+1) {
			cut.see(piece)
		}
		require.Equal(t, whole.streamLimit(), cut.streamLimit())
		require.Equal(t, whole.left, cut.left)
	})
}
