package member

import (
	"slices"
	"strings"
	"sync/atomic"

	"go.uber.org/zap/zapcore"
)

var (
	// flagAdvice begins the warnings that etcd gives at every start, about flags of its own program.
	// The last comes with auth off too, so the manual gives that advice instead.
	flagAdvice = []string{
		"Running http and grpc server on single port",
		"it isn't recommended to use default name",
		"simple token is not cryptographically signed",
	}
	// listenerErrors begins what etcd logs when a listener closes, even if it was told to stop.
	listenerErrors = []string{
		"setting up serving from embedded etcd failed",
		"stopping insecure grpc server", "stopped insecure grpc server",
		"stopping secure grpc server", "stopped secure grpc server",
	}
)

// A filterCore leaves out those of etcd's warnings and errors that come with every start and stop,
// and passes the fields of the other entries through redact.
type filterCore struct {
	zapcore.Core
	stopping *atomic.Bool
}

func (c filterCore) With(fields []zapcore.Field) zapcore.Core {
	return filterCore{c.Core.With(redact(fields)), c.stopping}
}

func (c filterCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	begins := func(prefix string) bool { return strings.HasPrefix(entry.Message, prefix) }
	routine := slices.ContainsFunc(flagAdvice, begins) || (c.stopping.Load() && slices.ContainsFunc(listenerErrors, begins))
	if routine || !c.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, c)
}

// Write goes through the inner core's Check, which is where Caddy chooses among its logs.
func (c filterCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	c.Core.Check(entry, nil).Write(redact(fields)...)
	return nil
}
