package rpc

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	_ "google.golang.org/grpc/encoding/gzip" // Clients may compress their requests.
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
)

const (
	prefixSize = 5

	// A reader's buffer follows its traffic between these sizes: most streams
	// are silent, and a few send a million small messages.
	minBuffer = 128
	maxBuffer = 32 << 10
)

// AppendPrefix appends what precedes a message of the given size on the wire.
func AppendPrefix(b []byte, size int) []byte {
	return binary.BigEndian.AppendUint32(append(b, 0), uint32(size))
}

// A frameReader splits a byte stream into gRPC messages. It reads only when it
// has no whole message, which is what gives a client back-pressure.
type frameReader struct {
	src        io.Reader
	limit      int
	compressor encoding.Compressor
	// claim covers buf, and the last message if it was inflated.
	claim budget.Claim

	// buf[pos:] has been read from src, and not yet returned.
	buf []byte
	pos int
	// err is what ended src. It is reported once buf is used up.
	err error
}

// next returns a message that is valid until the following call, or io.EOF.
func (r *frameReader) next() ([]byte, error) {
	if err := r.fill(prefixSize); err != nil {
		return nil, err
	}
	flag, size := r.buf[r.pos], int64(binary.BigEndian.Uint32(r.buf[r.pos+1:]))
	if flag > 1 {
		return nil, status.Errorf(codes.Internal, "grpc: received unexpected payload format %d", flag)
	}
	if size > int64(r.limit) {
		return nil, status.Errorf(codes.ResourceExhausted, "grpc: received message larger than max (%d vs. %d)", size, r.limit)
	}
	if err := r.fill(prefixSize + int(size)); err != nil {
		return nil, err
	}
	start := r.pos + prefixSize
	r.pos = start + int(size)
	msg := r.buf[start:r.pos:r.pos]
	if flag == 1 {
		return r.inflate(msg)
	}
	return msg, nil
}

// buffered reports whether next would return without reading.
func (r *frameReader) buffered() bool {
	rest := r.buf[r.pos:]
	return len(rest) >= prefixSize && int64(len(rest)-prefixSize) >= int64(binary.BigEndian.Uint32(rest[1:]))
}

// fill reads until need bytes are buffered. The buffer grows with the bytes
// that arrive, never with the size that a prefix claims.
func (r *frameReader) fill(need int) error {
	for len(r.buf)-r.pos < need {
		if r.err != nil {
			if errors.Is(r.err, io.EOF) && r.pos < len(r.buf) {
				return status.Error(codes.Internal, "grpc: the stream ended in the middle of a message")
			}
			return r.err
		}
		if err := r.makeRoom(need); err != nil {
			return err
		}
		n, err := r.src.Read(r.buf[len(r.buf):cap(r.buf)])
		if errors.Is(err, errNothingYet) {
			return err
		}
		r.buf, r.err = r.buf[:len(r.buf)+n], err
	}
	return nil
}

// shed lets go of the buffer, unless that holds a part of a message.
func (r *frameReader) shed() {
	if r.pos == len(r.buf) {
		r.replace(nil)
		r.pos = 0
		r.claim.Release()
	}
}

func (r *frameReader) makeRoom(need int) error {
	rest, size := r.buf[r.pos:], cap(r.buf)
	switch {
	case len(r.buf) == size:
		size = max(minBuffer, min(4*size, max(need, maxBuffer)))
	case len(rest) == 0 && len(r.buf) < minBuffer:
		size = minBuffer
	case len(rest) == 0:
		size = min(size, maxBuffer)
	}
	if err := r.claim.Resize(size); err != nil {
		return err
	}
	if size != cap(r.buf) {
		r.replace(append(newBuffer(size), rest...))
	} else if r.pos > 0 {
		r.buf = append(r.buf[:0], rest...)
	}
	r.pos = 0
	return nil
}

// buffers has the sizes up to maxBuffer, through which a detached call goes with each burst of requests.
var buffers = mem.NewTieredBufferPool(minBuffer, 4*minBuffer, 16*minBuffer, 64*minBuffer, maxBuffer)

func newBuffer(size int) []byte {
	if size > maxBuffer {
		return make([]byte, 0, size)
	}
	return (*buffers.Get(size))[:0]
}

func (r *frameReader) replace(buf []byte) {
	if size := cap(r.buf); size > 0 && size <= maxBuffer {
		buffers.Put(new(r.buf))
	}
	r.buf = buf
}

func (r *frameReader) inflate(msg []byte) ([]byte, error) {
	if r.compressor == nil {
		return nil, status.Error(codes.Internal, "grpc: compressed flag set with identity or empty encoding")
	}
	plain, err := r.compressor.Decompress(bytes.NewReader(msg))
	if err == nil {
		msg, err = io.ReadAll(io.LimitReader(plain, int64(r.limit)+1))
	}
	if err != nil {
		return nil, status.Errorf(codes.Internal, "grpc: failed to decompress the received message: %v", err)
	}
	if len(msg) > r.limit {
		return nil, status.Errorf(codes.ResourceExhausted, "grpc: received message after decompression larger than max %d", r.limit)
	}
	return msg, r.claim.Resize(cap(r.buf) + cap(msg))
}
