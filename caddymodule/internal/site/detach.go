package site

import (
	"io"
	"net/http"
	"reflect"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/h2"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// manyStreams is how many make the listener wrapper worth a word in the log.
const manyStreams = 1000

// Detach is AdmitVariant for a stream that is to outlast its handler. That needs the listener
// wrapper, and a body that no earlier handler has limited or replaced.
func (s *Site) Detach(r *http.Request, variant int) (d rpc.Detachment, ok bool) {
	stream := h2.StreamOf(r.Context())
	if stream == nil || !stream.IsBody(bareBody(r.Body)) {
		return d, false
	}
	return rpc.Detachment{Stream: stream, Until: s.tenureOf(r, variant).ctx, Ended: s.logEnd(r)}, true
}

// bareBody returns what is under the wrappers that Caddy's server puts on every body.
func bareBody(body io.Reader) io.Reader {
	// This one counts bytes for the access log, and is not exported.
	if v := reflect.Indirect(reflect.ValueOf(body)); v.Kind() == reflect.Struct && v.Type().String() == "caddyhttp.lengthReader" {
		if source := v.FieldByName("Source"); source.IsValid() {
			body, _ = reflect.TypeAssert[io.Reader](source)
		}
	}
	if timed, ok := body.(*caddyhttp.IdleTimeoutReader); ok {
		return timed.ReadCloser
	}
	return body
}

// logEnd returns what logs the end of a detached stream, or nil if nothing would show. The
// access log has only its start.
func (s *Site) logEnd(r *http.Request) func(*status.Status) {
	level := zapcore.DebugLevel
	if skip, _ := caddyhttp.GetVar(r.Context(), caddyhttp.LogSkipVar).(bool); s.server.Logs != nil && !skip {
		level = zapcore.InfoLevel
	}
	if !s.log.Core().Enabled(level) {
		return nil
	}
	log, remote, method, began := s.log, r.RemoteAddr, r.URL.Path, time.Now()
	return func(st *status.Status) {
		log.Log(level, "a stream has ended", zap.String("remote_addr", remote), zap.String("uri", method),
			zap.Stringer("code", st.Code()), zap.Duration("duration", time.Since(began)))
	}
}

var suggested sync.Once

func (s *Site) suggestWrapper(r *http.Request) {
	if r.ProtoMajor == 2 && s.counts.Streams.Load() >= manyStreams && h2.StreamOf(r.Context()) == nil {
		suggested.Do(func() {
			s.log.Info(`so many streams would take far less memory with "servers { listener_wrappers { etcd } }" in the global options`)
		})
	}
}
