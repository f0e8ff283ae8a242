package site

// Caddy copies a request's URL and headers for its logs before any handler runs, and knows only
// Authorization and cookies to be secret. Over HTTP/3 no module comes earlier than that copy. So
// tokens are taken out where they would be written: the loggers of the server and of its handlers
// are wrapped. They are private fields, which are found by their type.

import (
	"net/http"
	"reflect"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
)

// secrets is what must not reach the logs of one server, beside etcd's tokens in headers. It
// changes only while the server is provisioned.
type secrets struct{ inURLs []urlSecret }

type urlSecret struct {
	// site returns the hosts of the handler's sites, and those of the sites before them.
	site func() (hosts, earlier []string)
	mask func(string) string
}

// RedactTokens keeps the etcd tokens in requests' headers out of the server's logs.
func (s *Site) RedactTokens() {
	server := s.server
	if server.secrets != nil {
		return
	}
	server.secrets = new(secrets)
	server.secrets.wrapLoggers(server.Server)
	// Not all handlers exist yet.
	wrapHandlers := sync.OnceFunc(func() {
		server.secrets.wrapRoutes(server.Routes)
		if server.Errors != nil {
			server.secrets.wrapRoutes(server.Errors.Routes)
		}
		for _, route := range server.NamedRoutes {
			server.secrets.wrapRoutes(caddyhttp.RouteList{*route})
		}
	})
	beforeServing(server.Server, func(*http.Server) { wrapHandlers() })
	s.OnStart(wrapHandlers)
}

// RedactURLs is RedactTokens for a handler whose URLs hold secrets too. All that is logged about
// the requests for its site goes through mask, since headers such as Referer repeat a URL.
func (s *Site) RedactURLs(mask func(string) string) {
	s.RedactTokens()
	site := sync.OnceValues(func() (hosts, earlier []string) {
		config, err := s.server.config()
		if err != nil {
			return []string{anyHost}, nil
		}
		if ways := waysTo(s.handler, config.Routes); len(ways) > 0 {
			earlier = otherHosts(config.Routes[:ways[0][0].route], anyHost)
		}
		return config.hostsOf(s.handler), earlier
	})
	s.server.secrets.inURLs = append(s.server.secrets.inURLs, urlSecret{site, mask})
}

func (s *secrets) wrapRoutes(routes caddyhttp.RouteList) {
	for _, route := range routes {
		for _, handler := range route.Handlers {
			s.wrapLoggers(handler)
			if subroute, ok := handler.(*caddyhttp.Subroute); ok {
				s.wrapRoutes(subroute.Routes)
			}
		}
	}
}

func (s *secrets) wrapLoggers(module any) {
	for _, logger := range loggersOf(module) {
		*logger = (*logger).WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core { return redactingCore{Core: core, secrets: s} }))
	}
}

// loggersOf returns the fields of a module that hold a logger.
func loggersOf(module any) (loggers []**zap.Logger) {
	value := reflect.Indirect(reflect.ValueOf(module))
	if value.Kind() != reflect.Struct || !value.CanAddr() {
		return nil
	}
	for _, field := range value.Fields() {
		if field.Type() == reflect.TypeFor[*zap.Logger]() && !field.IsNil() {
			loggers = append(loggers, (**zap.Logger)(field.Addr().UnsafePointer()))
		}
	}
	return loggers
}

// maskFor returns the mask of r's site, or nil.
func (s *secrets) maskFor(r *http.Request) func(string) string {
	host := withoutPort(r.Host)
	for _, secret := range s.inURLs {
		if hosts, earlier := secret.site(); matchHost(hosts, host) >= 0 && matchHost(earlier, host) < 0 {
			return secret.mask
		}
	}
	return nil
}

type redactingCore struct {
	zapcore.Core
	secrets *secrets
	// mask is that of the request which the fields so far are about, or nil.
	mask func(string) string
}

func (c redactingCore) With(fields []zapcore.Field) zapcore.Core {
	fields = c.redact(fields)
	c.Core = c.Core.With(fields)
	return c
}

// Check leaves it to the wrapped core to choose the outputs.
func (c redactingCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	outputs := c.Core.Check(entry, nil)
	if outputs == nil {
		return checked
	}
	return checked.AddCore(entry, redactingEntry{c, outputs})
}

type redactingEntry struct {
	redactingCore
	outputs *zapcore.CheckedEntry
}

func (e redactingEntry) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	e.outputs.Entry = entry
	e.outputs.Write(e.redact(fields)...)
	return nil
}

// redact returns fields without their secrets, and sets the mask if one of them is a request.
func (c *redactingCore) redact(fields []zapcore.Field) []zapcore.Field {
	fields = slices.Clone(fields)
	for i, field := range fields {
		if logged, ok := field.Interface.(caddyhttp.LoggableHTTPRequest); ok {
			c.mask = c.secrets.maskFor(logged.Request)
			logged.Request = c.redactRequest(logged.Request)
			fields[i].Interface = logged
		}
	}
	if c.mask == nil {
		return fields
	}
	for i, field := range fields {
		if logged, ok := field.Interface.(caddyhttp.LoggableHTTPHeader); ok {
			logged.Header = c.maskedCopy(logged.Header)
			fields[i].Interface = logged
		} else if field.Type == zapcore.StringType {
			fields[i].String = c.mask(field.String)
		}
	}
	return fields
}

func (c *redactingCore) redactRequest(r *http.Request) *http.Request {
	tokenHeaders := authtoken.Headers(r)
	if len(tokenHeaders) == 0 && c.mask == nil {
		return r
	}
	redacted := *r
	redacted.Header = c.maskedCopy(r.Header)
	if c.mask != nil {
		redacted.RequestURI = c.mask(r.RequestURI)
	}
	for _, name := range tokenHeaders {
		redacted.Header[name] = []string{"REDACTED"}
	}
	return &redacted
}

func (c *redactingCore) maskedCopy(header http.Header) http.Header {
	header = header.Clone()
	if c.mask == nil {
		return header
	}
	for _, values := range header {
		for i, value := range values {
			values[i] = c.mask(value)
		}
	}
	return header
}
