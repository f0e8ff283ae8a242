package rpc

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"hash/maphash"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"
	"unique"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// writeGrace is how long a call that has ended may take to send what it has
// queued, before its stream is reset.
const writeGrace = time.Second

var peerSeed = maphash.MakeSeed()

// IsGRPC reports whether r is a gRPC call with protobuf messages.
func IsGRPC(r *http.Request) bool {
	mediaType, _, _ := strings.Cut(r.Header.Get("Content-Type"), ";")
	return r.Method == http.MethodPost && (mediaType == "application/grpc" || mediaType == "application/grpc+proto")
}

type abortable struct {
	context.Context
	cancel context.CancelCauseFunc
}

// WithAbort is context.WithCancelCause for one request. Serve takes that context
// as the call's own, which saves each stream a context.
func WithAbort(parent context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	return &abortable{ctx, cancel}, cancel
}

// Serve answers the gRPC call r with h. A message may hold up to limit bytes.
func Serve(w http.ResponseWriter, r *http.Request, limit int, h Handler) {
	if r.ProtoMajor < 2 {
		http.Error(w, "gRPC needs HTTP/2, and this request came in HTTP/1; check the client, any proxy in between, and the server's protocols", http.StatusHTTPVersionNotSupported)
		return
	}
	s := &Stream{method: unique.Make(r.URL.Path), connection: maphash.String(peerSeed, r.RemoteAddr), in: frameReader{src: r.Body, limit: limit}}
	out := &httpSink{w: w, stream: s}
	s.out = out
	if own, ok := r.Context().(*abortable); ok {
		s.ctx, s.cancel = own, own.cancel
	} else {
		s.ctx, s.cancel = context.WithCancelCause(r.Context())
	}
	defer s.cancel(nil)

	timeout, err := s.readHeaders(r.Header)
	if timeout > 0 {
		var cancel context.CancelFunc
		s.ctx, cancel = context.WithTimeout(s.ctx, timeout)
		defer cancel()
	}
	if err != nil {
		out.finish(s.Status(err))
		return
	}
	defer Interrupt(s.ctx, w, r)()
	out.finish(s.run(h))
}

// Interrupt releases a handler's blocked reads and writes once ctx ends. The
// handler must call the result before it returns.
func Interrupt(ctx context.Context, w http.ResponseWriter, r *http.Request) (stop func()) {
	// The handler receives from stopped, which ends the interruption.
	stopped := make(chan struct{})
	cancel := contain.OnDone(ctx, func() {
		defer close(stopped)
		// Only the server's own writer takes deadlines during a write.
		conn := http.NewResponseController(innermost(w))
		_ = conn.SetWriteDeadline(time.Now().Add(writeGrace))
		if r.ProtoMajor == 1 {
			_ = conn.SetReadDeadline(time.Now())
		} else {
			_ = r.Body.Close()
		}
		// Caddy's wrappers move the deadline again with each write.
		for {
			select {
			case stopped <- struct{}{}:
				return
			case <-time.After(writeGrace):
				_ = conn.SetWriteDeadline(time.Now())
			}
		}
	})
	return func() {
		if !cancel() {
			<-stopped
		}
	}
}

func innermost(w http.ResponseWriter) http.ResponseWriter {
	for {
		wrapper, ok := w.(interface{ Unwrap() http.ResponseWriter })
		if !ok {
			return w
		}
		w = wrapper.Unwrap()
	}
}

func (s *Stream) readHeaders(header http.Header) (timeout time.Duration, err error) {
	s.md = make(metadata.MD, 2)
	for name, values := range header {
		if len(values) == 0 {
			continue
		}
		switch name {
		case "Grpc-Timeout":
			if timeout, err = parseTimeout(values[0]); err != nil {
				return 0, status.Errorf(codes.Internal, "malformed grpc-timeout: %v", err)
			}
		case "Grpc-Encoding":
			s.in.compressor = encoding.GetCompressor(values[0])
			if s.in.compressor == nil && values[0] != encoding.Identity {
				return 0, status.Errorf(codes.Unimplemented, "grpc: Decompressor is not installed for grpc-encoding %q", values[0])
			}
		case "Content-Type", "Content-Length", "Te", "User-Agent", "Accept-Encoding", "Grpc-Accept-Encoding", "Cookie":
			// These are about this hop.
		default:
			key := strings.ToLower(name)
			if s.md[key], err = decodeValues(key, values); err != nil {
				return 0, status.Errorf(codes.Internal, "malformed binary metadata %q: %v", key, err)
			}
		}
	}
	return timeout, nil
}

func decodeValues(key string, values []string) ([]string, error) {
	if !strings.HasSuffix(key, "-bin") {
		return values, nil
	}
	decoded := make([]string, len(values))
	for i, v := range values {
		b, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(v, "="))
		if err != nil {
			return nil, err
		}
		decoded[i] = string(b)
	}
	return decoded, nil
}

var timeoutUnits = map[byte]time.Duration{
	'H': time.Hour, 'M': time.Minute, 'S': time.Second,
	'm': time.Millisecond, 'u': time.Microsecond, 'n': time.Nanosecond,
}

// parseTimeout returns a positive duration.
func parseTimeout(s string) (time.Duration, error) {
	if len(s) < 2 || len(s) > 9 {
		return 0, errors.New("it must be one to eight digits and a unit")
	}
	unit := timeoutUnits[s[len(s)-1]]
	n, err := strconv.ParseUint(s[:len(s)-1], 10, 32)
	if unit == 0 || err != nil {
		return 0, fmt.Errorf("%q is not digits and a unit", s)
	}
	return max(1, min(time.Duration(n), math.MaxInt64/unit)*unit), nil
}

type httpSink struct {
	w       http.ResponseWriter
	stream  *Stream
	started bool
}

func (o *httpSink) start() {
	if o.started {
		return
	}
	o.started = true
	header := o.w.Header()
	header["Content-Type"] = []string{"application/grpc"}
	header["Date"], header["Content-Length"] = nil, nil
	addMetadata(header, "", o.stream.Header)
}

func (o *httpSink) Write(p []byte) (int, error) {
	o.start()
	return o.w.Write(p)
}

func (o *httpSink) Flush() error {
	o.start()
	return http.NewResponseController(o.w).Flush()
}

// finish sends the status: in trailers, or in the headers if nothing was sent.
func (o *httpSink) finish(st *status.Status) {
	prefix := ""
	if o.started {
		prefix = http.TrailerPrefix
	}
	o.start()
	addStatus(o.w.Header(), prefix, o.stream.Trailer, st)
	if prefix == "" {
		o.w.WriteHeader(http.StatusOK)
	}
}

func addStatus(header http.Header, prefix string, trailer metadata.MD, st *status.Status) {
	addMetadata(header, prefix, trailer)
	header[prefix+"Grpc-Status"] = []string{strconv.Itoa(int(st.Code()))}
	if st.Code() != codes.OK {
		header[prefix+"Grpc-Message"] = []string{escapeMessage(st.Message())}
		if p := st.Proto(); len(p.GetDetails()) > 0 {
			if b, err := proto.Marshal(p); err == nil {
				header[prefix+"Grpc-Status-Details-Bin"] = []string{base64.RawStdEncoding.EncodeToString(b)}
			}
		}
	}
}

func addMetadata(header http.Header, prefix string, md metadata.MD) {
	for key, values := range md {
		if key == "content-type" || key == "server" || key == "alt-svc" || strings.HasPrefix(key, "grpc-") {
			continue
		}
		name := prefix + http.CanonicalHeaderKey(key)
		for _, v := range values {
			if strings.HasSuffix(key, "-bin") {
				v = base64.RawStdEncoding.EncodeToString([]byte(v))
			}
			header[name] = append(header[name], v)
		}
	}
}

// escapeMessage applies the percent-encoding of the grpc-message field.
func escapeMessage(msg string) string {
	var b []byte
	for _, c := range []byte(msg) {
		if c < ' ' || c > '~' || c == '%' {
			b = fmt.Appendf(b, "%%%02X", c)
		} else {
			b = append(b, c)
		}
	}
	return string(b)
}
