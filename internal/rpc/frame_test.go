package rpc

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/status"
)

func framed(msg []byte) []byte { return append(AppendPrefix(nil, len(msg)), msg...) }

func zipped(t testing.TB, msg []byte) []byte {
	var buf bytes.Buffer
	w := gzip.NewWriter(&buf)
	_, err := w.Write(msg)
	require.NoError(t, errors.Join(err, w.Close()))
	frame := framed(buf.Bytes())
	frame[0] = 1
	return frame
}

func readAll(src io.Reader, limit int) (msgs []string, err error) {
	r := frameReader{src: src, limit: limit, compressor: encoding.GetCompressor("gzip")}
	for {
		msg, err := r.next()
		if err != nil {
			return msgs, err
		}
		msgs = append(msgs, string(msg))
	}
}

func TestMessagesOfEverySizeComeOutWhole(t *testing.T) {
	var wire []byte
	var want []string
	for i, size := range []int{0, 1, minBuffer - prefixSize, minBuffer, 3, maxBuffer, 10 * maxBuffer, 0, 7, maxBuffer - 1} {
		msg := bytes.Repeat([]byte{byte(i)}, size)
		wire, want = slices.Concat(wire, framed(msg), zipped(t, msg)), append(want, string(msg), string(msg))
	}
	for _, src := range []io.Reader{bytes.NewReader(wire), iotest.OneByteReader(bytes.NewReader(wire)), iotest.DataErrReader(bytes.NewReader(wire))} {
		got, err := readAll(src, 1<<20)
		require.ErrorIs(t, err, io.EOF)
		require.Equal(t, want, got)
	}
}

func TestAClaimedSizeAllocatesNothing(t *testing.T) {
	r := frameReader{src: bytes.NewReader(AppendPrefix(nil, 1<<29)), limit: 1 << 30}
	_, err := r.next()
	require.Equal(t, codes.Internal, status.Code(err))
	require.LessOrEqual(t, cap(r.buf), minBuffer)
}

func FuzzFrames(f *testing.F) {
	const limit = 300
	f.Add(slices.Concat(framed([]byte("one")), framed(nil), framed(make([]byte, limit))))
	f.Add(framed(make([]byte, limit+1)))
	f.Add(zipped(f, make([]byte, 100*limit)))
	f.Add([]byte{2, 0, 0, 0, 0})
	f.Add([]byte{0, 0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, wire []byte) {
		msgs, err := readAll(bytes.NewReader(wire), limit)
		if !errors.Is(err, io.EOF) {
			require.Contains(t, []codes.Code{codes.Internal, codes.ResourceExhausted}, status.Code(err))
		}
		for _, msg := range msgs {
			require.LessOrEqual(t, len(msg), limit)
		}
		trickled, trickledErr := readAll(iotest.OneByteReader(bytes.NewReader(wire)), limit)
		require.Equal(t, msgs, trickled)
		require.Equal(t, err.Error(), trickledErr.Error())
	})
}
